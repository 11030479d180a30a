"""Where each layer lies in a sequence's memory: in its blocks, its recurrent state, and its pending nodes' notes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenleap.backends.cache_specs import AttentionSpec, CacheSpec, DeltaSpec, HistorySpec
from tokenleap.backends.gpu.device import Device


@dataclass(frozen=True)
class DeltaShape:
    heads: int
    key_dim: int
    value_dim: int
    padded_dim: int
    values: int  # of the value dimensions, for one program
    notes: int  # floats for a node
    head_notes: int  # and for one head among them

    def grid(self, first: int) -> tuple[int, int, int]:
        return first, self.heads, cdiv(self.value_dim, self.values)


def slot_width(spec: AttentionSpec) -> int:
    """A slot holds all heads' keys, and then their values."""
    return spec.vectors * spec.heads * spec.head_dim


def _head_notes(spec: DeltaSpec) -> int:
    return spec.key_dim + spec.value_dim + 2


class CacheMap:
    """`tables` gives each attention layer the number of its block table. A block holds its layers in order."""

    def __init__(self, device: Device, specs: Sequence[CacheSpec], tables: Mapping[int, int]) -> None:
        self.specs = specs
        self.state = self.notes = 0  # in floats
        places: list[tuple[int, int]] = []
        by_table: list[list[tuple[int, int]]] = [[] for _ in set(tables.values())]
        by_spec: dict[HistorySpec | DeltaSpec, list[tuple[int, int]]] = {}
        for layer, spec in enumerate(specs):
            if isinstance(spec, AttentionSpec):
                earlier = by_table[tables[layer]]
                places.append((sum(earlier[-1]) if earlier else 0, tables[layer]))
                earlier.append((places[-1][0], slot_width(spec)))
            else:
                places.append((self.state, self.notes))
                by_spec.setdefault(spec, []).append(places[-1])
                self.state += spec.bytes_read(0) // 4
                self.notes += spec.width if isinstance(spec, HistorySpec) else spec.heads * _head_notes(spec)
        self._places = device.upload(places, torch.int64)
        self.widest = max((width for layers in by_table for _, width in layers), default=0)
        self.table_layers = [device.upload(layers, torch.int64) for layers in by_table]  # each one's start and width
        self.recurrent_places = {spec: device.upload(layers, torch.int64) for spec, layers in by_spec.items()}

    def place(self, layer: int) -> Tensor:
        return self._places[layer]

    def delta_shape(self, spec: DeltaSpec) -> DeltaShape:
        padded, values = next_power_of_2(max(spec.key_dim, spec.value_dim)), min(next_power_of_2(spec.value_dim), 32)
        return DeltaShape(spec.heads, spec.key_dim, spec.value_dim, padded, values, self.notes, _head_notes(spec))
