"""Queues passes until a result is needed, and then launches them as one graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from tokenleap.backends.gpu.buffers import UINT8, Best, Region
from tokenleap.backends.gpu.device import Device
from tokenleap.backends.gpu.launches import Launch

_MAX_GRAPHS = 128


class Runnable(Hashable, Protocol):
    @property
    def launch(self) -> Callable[[], None]: ...


class Stream:
    """Whatever else touches the device's memory must `flush` first, so that everything happens in order."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.num_warm_ups = 0
        self._queue: dict[Hashable, tuple[Runnable, object]] = {}
        # The least recently used graph comes first. Plans that have run together only once have None.
        self._graphs: dict[tuple[Runnable, ...], Callable[[], None] | None] = {}
        self._launched: set[tuple[Hashable, type[Launch]]] = set()
        self._no_arena = device.allocate(0, UINT8)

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
        self.num_warm_ups += not self._graphs.get(plans)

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

    def launch_now(self, launches: Sequence[Launch], layout: Hashable) -> None:
        """For launches outside a pass, which have no buffers. Their kernels are compiled for each `layout`."""
        self.flush()
        if not self._launched >= (kinds := {(layout, type(launch)) for launch in launches}):
            self._launched |= kinds
            self.num_warm_ups += 1
        with self.device.launching():
            self.device.bind(launches, self._no_arena)()

    def forget(self, plan: Runnable) -> None:
        self._graphs = {plans: replay for plans, replay in self._graphs.items() if plan not in plans}


class DeviceArray:
    """An `Array` whose pass may still be queued. A pass also brings `on_host` or `best` back, if the result has one."""

    __slots__ = ("best", "on_host", "region", "stream")

    def __init__(
        self,
        stream: Stream,
        region: Region,
        on_host: NDArray[Any] | None = None,
        best: Best[NDArray[Any]] | None = None,
    ) -> None:
        self.stream, self.region, self.on_host, self.best = stream, region, on_host, best

    @property
    def shape(self) -> tuple[int, ...]:
        return self.region.shape

    @property
    def nbytes(self) -> int:
        return self.region.nbytes

    def ready(self) -> Region:
        self.stream.flush()
        return self.region

    def tolist(self) -> Any:
        region = self.ready()
        return (self.stream.device.read(region) if self.on_host is None else self.on_host).tolist()

    def __len__(self) -> int:
        return len(self.region)

    def __getitem__(self, rows: slice | list[int]) -> "DeviceArray":
        if isinstance(rows, slice):
            return DeviceArray(self.stream, self.region[rows])
        if rows and rows == list(range(rows[0], rows[0] + len(rows))):
            return DeviceArray(self.stream, self.stream.device.join([self.ready()[rows[0] : rows[0] + len(rows)]], 0))
        return DeviceArray(self.stream, self.stream.device.take(self.ready(), rows))

    def __setitem__(self, rows: slice, values: "DeviceArray") -> None:
        self.stream.device.copy(values.ready(), self.ready()[rows])
