"""What runs a server's requests. On one machine that is the batch thread, with a limited queue and metrics."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from tokenleap.engine.batch import Batch
from tokenleap.engine.batch_thread import BatchThread, Update
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.request import Request
from tokenleap.server.errors import ApiError
from tokenleap.server.metrics import Metrics
from tokenleap.server.options import ServerOptions


class Worker(Protocol):
    """The part of `BatchThread` that the routes use. A cluster's replicas stand behind it too."""

    on_stop: list[Callable[[], None]]

    @property
    def failure(self) -> ApiError | None: ...

    def check_capacity(self) -> None: ...

    def submit(self, requests: Sequence[Request]) -> asyncio.Queue[Update]: ...

    def cancel(self, requests: Sequence[Request]) -> None: ...


def serving_batch(loop: DecodeLoop, options: ServerOptions) -> Batch:
    """It also gives the loop's caches the options' budget."""
    if options.cache_gb:
        loop.ctx.caches.budget.limit = options.cache_gb * 1e9
    elif options.cache_gb == 0:
        loop.ctx.caches.in_memory = False
    return Batch(loop, options.parallel, isolate=options.isolate)


def refuse_if_full(present: int, capacity: int) -> None:
    """Raises a 429 if the queue is full. Until then it takes any number of choices, or a large `n` would starve."""
    if present >= capacity:
        message = f"the server holds {present} requests, and its limit is {capacity}; try again shortly"
        raise ApiError(message, status=429, code="queue_full")


class LocalWorker(BatchThread):
    def __init__(self, batch: Batch, capacity: int, metrics: Metrics) -> None:
        super().__init__(batch)
        self._capacity = capacity
        self._metrics = metrics

    @property
    def failure(self) -> ApiError | None:
        failure = super().failure
        return ApiError(f"{failure}; restart the server", status=503, code="engine_stopped") if failure else None

    def check_capacity(self) -> None:
        super().check_capacity()
        refuse_if_full(len(self._listeners), self._capacity)

    def _on_first_token(self, seconds: float) -> None:
        self._metrics.first_token_seconds.observe(seconds)

    def _on_end(self, request: Request) -> None:
        self._metrics.record(request)
