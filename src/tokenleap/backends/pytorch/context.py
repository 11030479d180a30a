"""What the rows of a pass can see. All that changes between passes of one shape is held in tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from tokenleap.backends.cache import Segment
from tokenleap.backends.interface import AttentionMask
from tokenleap.backends.pytorch.storage import TorchStorage

_Layer = TypeVar("_Layer")


def describe(segment: Segment) -> torch.Tensor:
    """The segment's numbers, for `SequenceView`: length, first, each node's depth, and who is whose ancestor."""
    count = len(segment.parents)
    lineage = np.eye(count, dtype=np.int64)
    for node, parent in enumerate(segment.parents):
        if parent >= 0:
            lineage[node] |= lineage[parent]
    return torch.from_numpy(np.concatenate([[segment.length, segment.first], lineage.sum(1) - 1, lineage.reshape(-1)]))


def span_of(segment: Segment) -> int:
    """How many slots attention reads. It is rounded up, so that one graph serves many lengths."""
    end = segment.length + len(segment.parents)
    step = max(256, 1 << max(end.bit_length() - 3, 0))
    return -(-end // step) * step


@dataclass
class SequenceView:
    segment: Segment  # only its shapes may be used in a pass that is captured
    numbers: torch.Tensor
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
        return self.numbers[0] + torch.arange(self.first_node, len(self.segment.parents), device=self.numbers.device)

    def mask(self, mask: AttentionMask, capacity: int) -> torch.Tensor:
        """[rows, the first indices of a ring]: true where the row sees what lies there."""
        if (mask, capacity) not in self._masks:
            self._masks[mask, capacity] = self._mask(mask, capacity)
        return self._masks[mask, capacity]

    def _mask(self, mask: AttentionMask, capacity: int) -> torch.Tensor:
        count, length = len(self.segment.parents), self.numbers[0]
        indices = torch.arange(min(span_of(self.segment), capacity), device=length.device)
        last = length + count - 1
        slots = last - (last - indices) % capacity  # the newest slot at each index; negative if never written
        positions, own = slots, self.slots()
        visible = (slots >= self.numbers[1]).expand(self.segment.rows, -1)
        if mask.causal:
            depths, lineage = self.numbers[2 : 2 + count], self.numbers[2 + count :].view(count, count)
            nodes = (slots - length).clamp(min=0)
            visible = visible & ((slots < length) | lineage[self.first_node :, nodes].bool())
            positions = torch.where(slots < length, slots, length + depths[nodes])
            own = length + depths[self.first_node :]
        if mask.window:
            visible = visible & (positions >= (length if mask.from_anchor else own[:, None] + 1) - mask.window)
        return visible


@dataclass
class PassContext:
    sequences: Sequence[SequenceView]
    capturable: bool = True  # until an operation looks at values, or at the tree, on the host

    def split(self, *tensors: torch.Tensor) -> Iterator[tuple[SequenceView, list[torch.Tensor]]]:
        start = 0
        for sequence in self.sequences:
            yield sequence, [tensor[start : start + sequence.segment.rows] for tensor in tensors]
            start += sequence.segment.rows
