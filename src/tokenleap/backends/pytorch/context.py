"""What the rows of a pass attend to. Whatever differs between passes of one shape is a tensor, for CUDA graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from tokenleap.backends.cache import Segment
from tokenleap.backends.interface import AttentionMask
from tokenleap.backends.pytorch.storage import TorchStorage

_Layer = TypeVar("_Layer")


def segment_metadata(segment: Segment) -> torch.Tensor:
    """Integers for `SequenceView`: length, first, depths [nodes], then the ancestor mask [nodes * nodes]."""
    count = len(segment.parents)
    ancestors = np.eye(count, dtype=np.int64)
    for node, parent in enumerate(segment.parents):
        if parent >= 0:
            ancestors[node] |= ancestors[parent]
    return torch.from_numpy(
        np.concatenate([[segment.length, segment.first], ancestors.sum(1) - 1, ancestors.reshape(-1)])
    )


def span_of(segment: Segment) -> int:
    """How many slots attention reads. It is rounded up, so that one graph serves many lengths."""
    end = segment.length + len(segment.parents)
    step = max(256, 1 << max(end.bit_length() - 3, 0))
    return -(-end // step) * step


@dataclass
class SequenceView:
    segment: Segment  # only its shapes may be used in a pass that is captured
    metadata: torch.Tensor  # from `segment_metadata`
    _masks: dict[tuple[AttentionMask, int], torch.Tensor] = field(default_factory=dict)

    @property
    def first_node(self) -> int:
        return len(self.segment.parents) - self.segment.rows

    def layer(self, index: int, kind: type[_Layer]) -> _Layer:
        storage = self.segment.storage
        assert isinstance(storage, TorchStorage)
        layer = storage.layers[index]
        assert isinstance(layer, kind)
        return layer

    def slots(self) -> torch.Tensor:
        return self.metadata[0] + torch.arange(self.first_node, len(self.segment.parents), device=self.metadata.device)

    def mask(self, mask: AttentionMask, capacity: int) -> torch.Tensor:
        """[rows, min(span, capacity)]: whether each row attends to the key at each index of a ring."""
        if (mask, capacity) not in self._masks:
            self._masks[mask, capacity] = self._mask(mask, capacity)
        return self._masks[mask, capacity]

    def _mask(self, mask: AttentionMask, capacity: int) -> torch.Tensor:
        count, length = len(self.segment.parents), self.metadata[0]
        indices = torch.arange(min(span_of(self.segment), capacity), device=length.device)
        last = length + count - 1
        slots = last - (last - indices) % capacity  # the newest slot at each index; negative if never written
        positions, own = slots, self.slots()
        visible = (slots >= self.metadata[1]).expand(self.segment.rows, -1)
        if mask.causal:
            depths, ancestors = self.metadata[2 : 2 + count], self.metadata[2 + count :].view(count, count)
            nodes = (slots - length).clamp(min=0)
            visible = visible & ((slots < length) | ancestors[self.first_node :, nodes].bool())
            positions = torch.where(slots < length, slots, length + depths[nodes])
            own = length + depths[self.first_node :]
        if mask.window:
            visible = visible & (positions >= (length if mask.from_anchor else own[:, None] + 1) - mask.window)
        return visible


@dataclass
class PassContext:
    sequences: Sequence[SequenceView]
    capturable: bool = True  # until an operation reads values or the tree's shape on the host

    def split(self, *tensors: torch.Tensor) -> Iterator[tuple[SequenceView, list[torch.Tensor]]]:
        start = 0
        for sequence in self.sequences:
            yield sequence, [tensor[start : start + sequence.segment.rows] for tensor in tensors]
            start += sequence.segment.rows
