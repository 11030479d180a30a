"""The server's batch thread: it limits the queue, and keeps the metrics."""

from tokenleap.engine.batch import Batch
from tokenleap.engine.batch_thread import BatchThread
from tokenleap.engine.request import Request
from tokenleap.server.errors import ApiError
from tokenleap.server.metrics import Metrics


class Worker(BatchThread):
    def __init__(self, batch: Batch, capacity: int, metrics: Metrics) -> None:
        super().__init__(batch)
        self._capacity = capacity
        self._metrics = metrics

    @property
    def failure(self) -> ApiError | None:
        failure = super().failure
        return ApiError(f"{failure}; restart the server", status=503, code="engine_stopped") if failure else None

    def check_capacity(self) -> None:
        """Raises a 429 if the queue is full. Until then it takes any number of choices, or a large `n` would starve."""
        super().check_capacity()
        if (present := len(self._listeners)) >= self._capacity:
            message = f"the server holds {present} requests, and its limit is {self._capacity}; try again shortly"
            raise ApiError(message, status=429, code="queue_full")

    def _on_first_token(self, seconds: float) -> None:
        self._metrics.first_token_seconds.observe(seconds)

    def _on_end(self, request: Request) -> None:
        self._metrics.record(request)
