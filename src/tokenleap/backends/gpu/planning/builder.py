"""Collects launches, and makes those in which a row reads only itself."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenleap.backends.gpu.device import Device
from tokenleap.backends.gpu.formats import TILE_INPUTS
from tokenleap.backends.gpu.kernels import rowwise
from tokenleap.backends.gpu.launches import Launch, Memory, Packed, Pointer, Strides, View, new_buffer, operand


def new_view(rows: int, width: int, *, packed: bool = False, dtype: torch.dtype = torch.float32) -> View:
    """With `packed`, there is also room for the rows as products take them."""
    return View(
        new_buffer(rows * width, dtype), rows, width, Strides(width), _new_packed(rows, width) if packed else None
    )


def _new_packed(rows: int, width: int) -> Packed:
    tiles = rows * cdiv(width, TILE_INPUTS)
    return Packed(new_buffer(tiles * TILE_INPUTS, torch.float16), new_buffer(tiles))


def packing(out: View) -> tuple[Pointer | None, Pointer | None]:
    return out.packed or (None, None)


def broadcast(b: View, like: View) -> View:
    row = b.strides.row if b.rows == like.rows else 0
    return View(b.memory, like.rows, like.width, replace(b.strides, row=row, repeat=cdiv(like.width, b.width)))


class Builder:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.launches: list[Launch] = []

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
        if grid[0]:
            self.launches.append(Launch(kernel, grid, arguments, options))

    def by_rows(self, kernel: Any, rows: int, across: int, *arguments: Any, **options: int) -> None:
        """For a kernel whose last argument is `ROWS`, with `across` programs for each of those."""
        at_once = self.device.rows_at_once
        self.launch(kernel, (cdiv(rows, at_once), across), *arguments, at_once, **options)

    def by_tiles(self, kernel: Any, out: View, *arguments: Any) -> View:
        """For a kernel that takes 256 columns, and whose arguments end in `out, rows, WIDTH, ROWS`."""
        self.by_rows(kernel, out.rows, cdiv(out.width, 256), *arguments, out.memory, out.rows, out.width)
        return out

    def combine(self, a: View, b: View | None, out: View, name: str = "", limit: float = 0.0) -> View:
        arguments = *operand(a), *operand(b and broadcast(b, a)), *operand(out), *packing(out)
        self.by_rows(rowwise.combine, a.rows, cdiv(a.width, 256), *arguments, a.rows, a.width, name, float(limit))
        return out

    def dense(self, x: View) -> View:
        return x if x.is_dense else self.combine(x, None, new_view(x.rows, x.width))

    def packed(self, x: View) -> Packed:
        if not x.packed:
            x.packed = _new_packed(x.rows, x.width)
            arguments = *operand(x), *operand(None), *operand(None), *x.packed
            self.by_rows(rowwise.combine, x.rows, cdiv(x.width, 256), *arguments, x.rows, x.width, "", 0.0)
        return x.packed

    def add_and_norm(self, a: View, b: View | None, weight: Tensor, epsilon: float, out: View) -> View:
        """Returns a + b."""
        sums, tiles = new_view(a.rows, a.width) if b else a, next_power_of_2(cdiv(a.width, 256))
        inputs = *operand(a), *operand(b and broadcast(b, a)), sums.memory if b else None, weight
        outputs = out.memory, *packing(out), a.rows, float(epsilon), a.width, tiles
        self.by_rows(rowwise.add_and_norm, a.rows, 1, *inputs, *outputs, num_warps=min(max(tiles, 4), 16))
        return sums

    def softmax(self, x: View) -> View:
        out = new_view(x.rows, x.width)
        self.by_rows(rowwise.softmax, x.rows, 1, *operand(x), out.memory, x.rows, x.width, next_power_of_2(x.width))
        return out

    def cos_sin(self, positions: View, frequencies: Tensor, gain: float) -> View:
        out = new_view(positions.rows, 2 * len(frequencies))
        arguments = positions.memory, frequencies, out.memory, out.rows, float(gain), out.width
        self.by_rows(rowwise.cos_sin, out.rows, cdiv(out.width, 256), *arguments)
        return out

    def step_function(self, ids: View, values: Tensor, step: int) -> View:
        out = new_view(ids.rows, 1)
        self.by_rows(
            rowwise.step_function, out.rows, 1, ids.memory, values, out.memory, out.rows, step, len(values) - 1
        )
        return out

    def fetch(self, source: Memory, rows: int, width: int) -> View:
        return self.by_tiles(rowwise.fetch, new_view(rows, width), source)

    def gather(self, x: View, indices: View) -> View:
        return self.by_tiles(rowwise.gather, new_view(indices.rows, x.width), *operand(x), *operand(indices))

    def pick_columns(self, x: View, sources: Tensor) -> View:
        return self.by_tiles(rowwise.pick_columns, new_view(x.rows, len(sources)), *operand(x), sources)

    def rule_out(self, x: View, mask: View) -> View:
        return self.by_tiles(rowwise.rule_out, new_view(x.rows, x.width), *operand(x), *operand(broadcast(mask, x)))
