"""Queues passes until a result is needed, and then launches them as one graph."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenleap.backends.gpu.device import Device

_MAX_GRAPHS = 128


class Runnable(Hashable, Protocol):
    def launch(self) -> None: ...


class Stream:
    """Whatever else touches the device's memory must `flush` first, so that everything happens in order."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._queue: dict[Hashable, tuple[Runnable, object]] = {}
        self._graphs: dict[tuple[Runnable, ...], Callable[[], None] | None] = {}  # least recently used first

    def holds(self, program: Hashable) -> bool:
        return program in self._queue

    def add(self, program: Hashable, plan: Runnable, needs: object) -> None:
        """`needs` is kept alive until the plan has run."""
        self._queue[program] = plan, needs

    def flush(self) -> None:
        """Plans that come for the first time are launched kernel by kernel, which compiles those."""
        if not self._queue:
            return
        queue, self._queue = self._queue, {}
        plans = tuple(plan for plan, _ in queue.values())

        def launch() -> None:
            for plan in plans:
                plan.launch()

        with self.device.launching():
            try:
                replay = (self._graphs.pop(plans) or self.device.capture(launch)) if plans in self._graphs else None
                (replay or launch)()
            finally:
                self.device.synchronize()
        self._graphs[plans] = replay
        if len(self._graphs) > _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def forget(self, plan: Runnable) -> None:
        self._graphs = {plans: replay for plans, replay in self._graphs.items() if plan not in plans}


class Best(NamedTuple):
    """Each row's shortlist, on the host."""

    values: NDArray[np.float32]
    ids: NDArray[np.int32]
    log_totals: NDArray[np.float32]


class DeviceArray:
    """An `Array` whose pass may still be queued. A pass also brings `on_host` or `best` back, if the result has one."""

    __slots__ = ("best", "on_host", "stream", "tensor")

    def __init__(
        self, stream: Stream, tensor: Tensor, on_host: NDArray[Any] | None = None, best: Best | None = None
    ) -> None:
        self.stream, self.tensor, self.on_host, self.best = stream, tensor, on_host, best

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def ready(self) -> Tensor:
        self.stream.flush()
        return self.tensor

    def tolist(self) -> Any:
        tensor = self.ready()
        return (tensor if self.on_host is None else self.on_host).tolist()

    def __len__(self) -> int:
        return self.tensor.shape[0]

    def __getitem__(self, rows: slice | list[int]) -> "DeviceArray":
        if isinstance(rows, slice):
            return DeviceArray(self.stream, self.tensor[rows])
        if rows and rows == list(range(rows[0], rows[0] + len(rows))):
            return DeviceArray(self.stream, self.ready()[rows[0] : rows[0] + len(rows)].clone())
        return DeviceArray(self.stream, self.ready().index_select(0, self.stream.device.upload(rows, torch.int64)))

    def __setitem__(self, rows: slice, values: "DeviceArray") -> None:
        self.ready()[rows] = values.ready()
