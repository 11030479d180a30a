"""The memory behind one sequence's cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.cache import AttentionSpec, CacheSpec, DeltaSpec, HistorySpec, needs_snapshots
from tokenleap.backends.cpu import _native
from tokenleap.backends.cpu.machine import allocate


class CpuStorage(_native.Cache):
    def __init__(self, specs: Sequence[CacheSpec], slots: int, max_pending: int) -> None:
        super().__init__()
        self._snapshotted: dict[int, NDArray[np.uint8]] = {}
        self._recurrent = [index for index, spec in enumerate(specs) if not isinstance(spec, AttentionSpec)]
        for index, spec in enumerate(specs):
            shape = _shape(spec, slots, max_pending)
            memory = allocate(shape.bytes, gradual=isinstance(spec, AttentionSpec))
            self.add_layer(shape, memory)
            if needs_snapshots(spec, slots, max_pending):
                self._snapshotted[index] = memory
        self.needs_snapshots = bool(self._snapshotted)

    def save(self) -> dict[int, NDArray[np.uint8]]:
        return {index: memory[: self.committed_bytes(index)].copy() for index, memory in self._snapshotted.items()}

    def restore(self, saved: dict[int, NDArray[np.uint8]] | None) -> None:
        if saved is None:
            for index in self._recurrent:
                self._snapshotted[index][: self.committed_bytes(index)] = 0
        for index, copy in (saved or {}).items():
            self._snapshotted[index][: len(copy)] = copy


def _shape(
    spec: CacheSpec, slots: int, max_pending: int
) -> _native.AttentionShape | _native.HistoryShape | _native.DeltaShape:
    match spec:
        case AttentionSpec():
            return _native.AttentionShape(spec.heads, spec.head_dim, spec.slots(slots, max_pending), spec.quantized)
        case HistorySpec():
            return _native.HistoryShape(spec.width, spec.kept, max_pending)
        case DeltaSpec():
            return _native.DeltaShape(spec.heads, spec.key_dim, spec.value_dim, max_pending)
