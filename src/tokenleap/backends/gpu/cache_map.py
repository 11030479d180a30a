"""Where each layer lies in a sequence's memory: in its blocks, its recurrent state, and its pending nodes' notes."""

from collections.abc import Mapping, Sequence

import numpy as np

from tokenleap.backends.cache_specs import AttentionSpec, CacheSpec, DeltaSpec, HistorySpec
from tokenleap.backends.gpu.buffers import Region
from tokenleap.backends.gpu.device import Device


def slot_width(spec: AttentionSpec) -> int:
    """A slot holds all heads' keys, and then their values."""
    return spec.vectors * spec.heads * spec.head_dim


def head_notes(spec: DeltaSpec) -> int:
    """A node's notes hold each head's key, value, decay and beta."""
    return spec.key_dim + spec.value_dim + 2


def node_notes(spec: HistorySpec | DeltaSpec) -> int:
    """The floats that a recurrent layer notes for a pending node."""
    return spec.width if isinstance(spec, HistorySpec) else spec.heads * head_notes(spec)


class CacheMap:
    """`tables` gives each attention layer the number of its block table. A block holds its layers in order."""

    def __init__(self, device: Device, specs: Sequence[CacheSpec], tables: Mapping[int, int]) -> None:
        self.specs = specs
        self.state = self.notes = 0  # Both sizes count floats: those of a sequence's state, and of one node's notes.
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
                self.notes += node_notes(spec)

        def upload(pairs: list[tuple[int, int]]) -> Region:
            return device.upload(np.array(pairs, np.int64).reshape(-1, 2))

        self._places, self._split = upload(places), device.attention_split
        heads = [spec.heads for spec in specs if isinstance(spec, AttentionSpec)]
        self._max_sets = self._split.max_sets(min(heads)) if heads else 1
        self.widest = max((width for layers in by_table for _, width in layers), default=0)
        self.table_layers = [upload(layers) for layers in by_table]  # A row is a layer's start and width.
        self.recurrent_places = {spec: upload(layers) for spec, layers in by_spec.items()}

    def place(self, layer: int) -> Region:
        """Two numbers: an attention layer's start and its table, or another's start in the state and in notes."""
        return self._places[layer : layer + 1]

    def sets_for(self, slots: int) -> int:
        """Enough of attention's sets for a text of this length. They double, so that a text needs few plans."""
        return min(1 << (max(slots - 1, 0) // self._split.span).bit_length(), self._max_sets)
