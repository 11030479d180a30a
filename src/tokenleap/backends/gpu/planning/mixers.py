"""Launches for what reads other tokens: attention, the short convolution and the delta rule."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenleap.backends.cache_specs import AttentionSpec, DeltaSpec, HistorySpec
from tokenleap.backends.gpu.cache_map import CacheMap
from tokenleap.backends.gpu.kernels import attention, recurrent
from tokenleap.backends.gpu.launches import Memory, Strides, View, new_buffer, operand
from tokenleap.backends.gpu.planning.builder import Builder, new_view, packing
from tokenleap.backends.gpu.row_table import ROW_WORDS, Row
from tokenleap.backends.interface import AttentionMask


@dataclass(frozen=True)
class HeadsShape:
    count: int
    dim: int
    padded_dim: int
    at_once: int


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_heads: int
    dim: int
    padded_dim: int
    queries: int  # for one program
    tile: int  # positions at once
    window: int
    from_anchor: bool
    causal: bool
    latent: bool
    cap: float


class RawHeads(NamedTuple):
    """Heads that are yet to be normed, if there is a `weight`, and rotated, if there are `angles`."""

    x: View
    dim: int
    weight: Tensor | None = None
    epsilon: float = 0.0
    angles: View | None = None


def prepare_heads(builder: Builder, heads: RawHeads) -> View:
    out = new_view(heads.x.rows, heads.x.width)
    _prepare(builder, heads, out.memory, None, None, None)
    return out


def _prepare(
    builder: Builder, heads: RawHeads, out: Memory | None, v: View | None, table: Memory | None, place: Tensor | None
) -> None:
    x, dim, weight, epsilon, angles = heads
    count, padded = x.width // dim, next_power_of_2(dim)
    shape = HeadsShape(count, dim, padded, min(next_power_of_2(count), cdiv(512, padded)))
    memories = *operand(x), weight, *operand(angles), out, *operand(v), table, place
    sizes = x.rows, float(epsilon), shape, angles.width // 2 if angles else 0
    builder.by_rows(attention.prepare_heads, x.rows, cdiv(count, shape.at_once), *memories, *sizes)


class Mixers:
    """For a pass whose row table is at `table`."""

    def __init__(self, builder: Builder, table: Memory, cache: CacheMap) -> None:
        self._builder, self.table, self._cache = builder, table, cache

    def attention_spec(self, layer: int) -> AttentionSpec:
        spec = self._cache.specs[layer]
        assert isinstance(spec, AttentionSpec)
        return spec

    def write_kv(self, layer: int, keys: RawHeads, v: View | None) -> None:
        _prepare(self._builder, keys, None, v, self.table, self._cache.place(layer))

    def attention(
        self, layer: int, q: View, scale: float, mask: AttentionMask, cap: float, sinks: Tensor | None, out: View
    ) -> View:
        builder, spec, lanes = self._builder, self.attention_spec(layer), self._builder.device.lanes
        heads, padded = q.width // spec.head_dim, max(next_power_of_2(spec.head_dim), 16)
        queries, tile = (32, 64) if padded <= 128 else (32, 32) if padded == 256 else (16, 16)  # to fit the registers
        shape = AttentionShape(heads, spec.heads, spec.head_dim, padded, queries, tile, *mask, spec.latent, float(cap))
        sums, totals = new_buffer(q.rows * lanes * q.width), new_buffer(q.rows * lanes * heads * 2)
        grid = cdiv(q.rows * heads // spec.heads, queries), spec.heads, lanes
        arguments = *operand(q), self.table, self._cache.place(layer), sums, totals, q.rows, float(scale), shape
        # Unless it is given a limit, the assembler spills a few registers to make room for another block.
        builder.launch(
            attention.attend, grid, *arguments, num_warps=4 if padded <= 64 else 8, num_stages=1, maxnreg=255
        )
        merged = sums, totals, sinks, out.memory, *packing(out), q.rows, q.width, spec.head_dim, lanes
        builder.by_rows(attention.merge, q.rows, cdiv(q.width, 256), *merged)
        return out

    def parent_rows(self, x: View) -> View:
        parents = self.table[ROW_WORDS + Row._fields.index("parent") :]
        return self._builder.gather(x, View(parents, x.rows, 1, Strides(ROW_WORDS)))

    def convolve(self, layer: int, x: View, weight: Tensor) -> View:
        spec, out = self._cache.specs[layer], new_view(x.rows, x.width)
        assert isinstance(spec, HistorySpec)
        memories = *operand(x), weight, out.memory, self.table, self._cache.place(layer)
        sizes = x.rows, spec.width, spec.kept, self._cache.notes
        self._builder.by_rows(recurrent.convolve, x.rows, cdiv(x.width, 256), *memories, *sizes)
        return out

    def delta_rule(self, layer: int, q: View, k: View, v: View, log_decay: View, beta: View, tiled: bool) -> View:
        builder, spec, out = self._builder, self._cache.specs[layer], new_view(v.rows, v.width)
        assert isinstance(spec, DeltaSpec)
        shape = self._cache.delta_shape(spec)
        context = self.table, self._cache.place(layer), k.width // spec.key_dim, int(tiled)
        inputs = [argument for each in (k, v, log_decay, beta) for argument in operand(each)]
        builder.by_rows(recurrent.note_delta, v.rows, spec.heads, *inputs, *context, shape)
        queries = builder.dense(q).memory
        builder.launch(recurrent.walk_delta, shape.grid(v.rows), queries, out.memory, *context, 0, shape)
        return out
