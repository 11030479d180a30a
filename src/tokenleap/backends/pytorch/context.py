"""What the rows of a pass attend to. Whatever differs between passes of one shape is a tensor, for CUDA graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from tokenleap.backends.blocks import BLOCK_SLOTS, blocks_for
from tokenleap.backends.cache import Segment
from tokenleap.backends.interface import AttentionMask
from tokenleap.backends.pytorch.storage import KeysAndValues, TorchStorage

_Layer = TypeVar("_Layer")


def storage_of(segment: Segment) -> TorchStorage:
    assert isinstance(segment.storage, TorchStorage)
    return segment.storage


def segment_metadata(segment: Segment) -> torch.Tensor:
    """Integers for `SequenceView`: length, first, depths [nodes], the ancestor mask [nodes * nodes], block tables."""
    count = len(segment.parents)
    ancestors = np.eye(count, dtype=np.int64)
    for node, parent in enumerate(segment.parents):
        if parent >= 0:
            ancestors[node] |= ancestors[parent]
    tables = [table.indices(span_of(segment)) for table in storage_of(segment).tables.values()]
    return torch.from_numpy(
        np.concatenate([[segment.length, segment.first], ancestors.sum(1) - 1, ancestors.reshape(-1), *tables])
    )


def span_of(segment: Segment) -> int:
    """How many blocks a pass's tables list. It is rounded up, so that one graph serves many lengths."""
    blocks = blocks_for(segment.length + len(segment.parents))
    step = 1 << max(blocks.bit_length() - 3, 0)
    return -(-blocks // step) * step


@dataclass
class SequenceView:
    segment: Segment  # A pass that is captured may use only the segment's shapes.
    metadata: torch.Tensor  # `segment_metadata` makes it.
    # The layers of a pass share these results, by mask and by store.
    _masks: dict[AttentionMask, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    _written: dict[int, torch.Tensor] = field(default_factory=dict)

    @property
    def first_node(self) -> int:
        return len(self.segment.parents) - self.segment.rows

    def layer(self, index: int, kind: type[_Layer]) -> _Layer:
        layer = storage_of(self.segment).layers[index]
        assert isinstance(layer, kind)
        return layer

    def written(self, layer: KeysAndValues) -> torch.Tensor:
        """[rows]: where each row's key and value go, among all the slots of the layer's blocks."""
        if layer.store.serial not in self._written:
            slots = self._slots()
            self._written[layer.store.serial] = (
                self._table(layer)[slots // BLOCK_SLOTS] * BLOCK_SLOTS + slots % BLOCK_SLOTS
            )
        return self._written[layer.store.serial]

    def attended(self, layer: KeysAndValues, mask: AttentionMask) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values, [2, heads, slots, head_dim], and [rows, slots]: whether each row attends to each."""
        if mask not in self._masks:
            blocks = self._blocks_in_view(mask.window)
            slots = (blocks[:, None] * BLOCK_SLOTS + torch.arange(BLOCK_SLOTS, device=blocks.device)).flatten()
            self._masks[mask] = blocks, self._visible(mask, slots)
        blocks, visible = self._masks[mask]
        return layer.blocks.index_select(2, self._table(layer)[blocks]).flatten(2, 3), visible

    def _slots(self) -> torch.Tensor:
        return self.metadata[0] + torch.arange(self.first_node, len(self.segment.parents), device=self.metadata.device)

    def _table(self, layer: KeysAndValues) -> torch.Tensor:
        serials, span = list(storage_of(self.segment).tables), span_of(self.segment)
        return self.metadata[-len(serials) * span :].view(-1, span)[serials.index(layer.store.serial)]

    def _blocks_in_view(self, window: int) -> torch.Tensor:
        """The sequence's last blocks, as many as can hold the window and the pending nodes."""
        span, count = span_of(self.segment), len(self.segment.parents)
        wanted = min(span, blocks_for(window + count) + 1) if window else span
        end = (self.metadata[0] + count - 1) // BLOCK_SLOTS + 1
        return (end - wanted).clamp(min=0) + torch.arange(wanted, device=end.device)

    def _visible(self, mask: AttentionMask, slots: torch.Tensor) -> torch.Tensor:
        count, length = len(self.segment.parents), self.metadata[0]
        positions, own = slots, self._slots()
        visible = ((slots >= self.metadata[1]) & (slots < length + count)).expand(self.segment.rows, -1)
        if mask.causal:
            depths, ancestors = self.metadata[2 : 2 + count], self.metadata[2 + count :][: count**2].view(count, count)
            nodes = (slots - length).clamp(0, count - 1)
            visible = visible & ((slots < length) | ancestors[self.first_node :, nodes].bool())
            positions = torch.where(slots < length, slots, length + depths[nodes])
            own = length + depths[self.first_node :]
        if mask.window:
            visible = visible & (positions >= (length if mask.from_anchor else own[:, None] + 1) - mask.window)
        return visible


@dataclass
class PassContext:
    sequences: Sequence[SequenceView]
    capturable: bool = True  # An operation clears this if it reads values or the tree's shape on the host.

    def split(self, *tensors: torch.Tensor) -> Iterator[tuple[SequenceView, list[torch.Tensor]]]:
        start = 0
        for sequence in self.sequences:
            yield sequence, [tensor[start : start + sequence.segment.rows] for tensor in tensors]
            start += sequence.segment.rows
