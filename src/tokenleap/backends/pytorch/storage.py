"""One sequence's cache as tensors that never move, so that a captured graph can go on using them."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch

from tokenleap.backends.cache import AttentionSpec, CacheSpec, DeltaSpec, HistorySpec, needs_snapshots


class KeysAndValues:
    """A ring: slot s lies at index s % capacity."""

    def __init__(self, spec: AttentionSpec, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        self.capacity = capacity
        shape = (2, spec.heads, capacity, spec.head_dim)
        if device.type == "cpu":  # as on the native backend: half precision, and memory that is touched as it fills
            self.committed = torch.from_numpy(np.zeros(shape, np.float16))
        else:
            self.committed = torch.zeros(shape, dtype=dtype, device=device)

    def keep(self, length: int, path: Sequence[int], index: torch.Tensor) -> None:
        if path[-1] != len(path) - 1:
            targets = (length + torch.arange(len(path), device=index.device)) % self.capacity
            self.committed[:, :, targets] = self.committed[:, :, (length + index) % self.capacity]


class History:
    def __init__(self, spec: HistorySpec, device: torch.device) -> None:
        self.committed = torch.zeros(spec.kept, spec.width, device=device)
        self.pending = self.committed[:0]

    def keep(self, length: int, path: Sequence[int], index: torch.Tensor) -> None:
        self.committed.copy_(torch.cat([self.committed, self.pending[index]])[len(path) :])


class DeltaState:
    def __init__(self, spec: DeltaSpec, device: torch.device) -> None:
        self.committed = torch.zeros(spec.heads, spec.key_dim, spec.value_dim, device=device)
        self.pending: list[tuple[torch.Tensor, ...]] = []  # each node's key, value, decay and beta, by head

    def step(self, state: torch.Tensor, node: int) -> torch.Tensor:
        """The state [heads, key_dim, value_dim] after a pending node, given the one before it."""
        key, value, decay, beta = self.pending[node]
        state = state * decay[:, None, None]
        change = (value - torch.einsum("hk,hkv->hv", key, state)) * beta[:, None]
        return state + key[:, :, None] * change[:, None, :]

    def keep(self, length: int, path: Sequence[int], index: torch.Tensor) -> None:
        for node in path:
            self.committed.copy_(self.step(self.committed, node))


Layer: TypeAlias = KeysAndValues | History | DeltaState


class TorchStorage:
    def __init__(
        self, specs: Sequence[CacheSpec], slots: int, max_pending: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        def layer(spec: CacheSpec) -> Layer:
            if isinstance(spec, AttentionSpec):
                return KeysAndValues(spec, spec.slots(slots, max_pending), device, dtype)
            return History(spec, device) if isinstance(spec, HistorySpec) else DeltaState(spec, device)

        self.layers = [layer(spec) for spec in specs]
        self._device = device
        self._snapshotted = [
            own for own, spec in zip(self.layers, specs, strict=True) if needs_snapshots(spec, slots, max_pending)
        ]
        self.needs_snapshots = bool(self._snapshotted)

    def keep(self, length: int, path: Sequence[int]) -> None:
        if path:
            index = torch.tensor(path).to(self._device, non_blocking=self._device.type == "cuda")
            for layer in self.layers:
                layer.keep(length, path, index)

    def save(self) -> list[torch.Tensor]:
        return [layer.committed.clone() for layer in self._snapshotted]

    def restore(self, saved: list[torch.Tensor] | None) -> None:
        for index, layer in enumerate(self._snapshotted):
            if saved is None:
                layer.committed.zero_()
            else:
                layer.committed.copy_(saved[index])
