"""The thread that runs the batch. It never waits for a client: each step's results go to queues."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from tokenleap.engine.batch import Batch
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.request import Request
from tokenleap.engine.results import FinishReason, Step
from tokenleap.errors import TokenleapError
from tokenleap.reporting import log


class Update(NamedTuple):
    """What one pass did for one choice."""

    choice: int
    step: Step
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None
    error: Exception | None


class _Listener(NamedTuple):
    choice: int
    deliver: Callable[[Update], None]
    submitted_at: float


class BatchThread:
    """`submit` and `cancel` are for the event loop's thread. Only its own thread touches the batch."""

    def __init__(self, batch: Batch) -> None:
        self.on_stop: list[Callable[[], None]] = []
        self._cause: str | None = None  # of the thread's death
        self._batch = batch
        self._listeners: dict[Request, _Listener] = {}
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tokenleap-batch", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        if self._thread is not threading.current_thread():  # the collector may call this from any thread
            self._thread.join()
        self._cause = self._cause or "being closed"
        self._fail_all()
        for action in self.on_stop:
            action()

    @property
    def failure(self) -> Exception | None:
        """What every request gets once the thread has ended."""
        return TokenleapError(f"the engine has stopped after {self._cause}") if self._cause else None

    def check_capacity(self) -> None:
        """Raises what a new request would get."""
        if self.failure:
            raise self.failure

    def submit(self, requests: Sequence[Request]) -> asyncio.Queue[Update]:
        """The queue gets the updates of all the requests. `Update.choice` is an index into `requests`."""
        self.check_capacity()
        updates: asyncio.Queue[Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(update: Update) -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(updates.put_nowait, update)

        for choice, request in enumerate(requests):
            self._listeners[request] = _Listener(choice, deliver, time.monotonic())
        self._inbox.put(lambda: self._batch.waiting.extend(requests))
        if self.failure:  # it may have failed just before it could see these
            self._fail_all()
        return updates

    def cancel(self, requests: Sequence[Request]) -> None:
        """Removes the requests from the batch after the pass in progress. Those that have ended are ignored."""
        for request in requests:
            self._inbox.put(partial(self._drop, request))

    def _run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            log.exception("the engine has stopped")
            self._cause = type(error).__name__
            self._fail_all()

    def _fail_all(self) -> None:
        for request in list(self._listeners):
            if listener := self._listeners.pop(request, None):
                listener.deliver(Update(listener.choice, Step([], [], done=True), [], None, self.failure))

    def _work(self) -> None:
        while True:
            while not self._batch or not self._inbox.empty():
                task = self._inbox.get()
                if task is None:
                    return
                task()
            for request in self._batch.step():
                self._report(request)

    def _report(self, request: Request) -> None:
        step, listener = request.take_step(), self._listeners[request]
        if not step.tokens and not request.over:
            return
        if len(step.tokens) == request.stats.generated and not request.error:
            self._on_first_token(time.monotonic() - listener.submitted_at)
        logprobs = request.take_logprobs()
        if request.over:
            self._drop(request)
        listener.deliver(Update(listener.choice, step, logprobs, request.finish_reason, request.error))

    def _drop(self, request: Request) -> None:
        if self._listeners.pop(request, None):
            self._batch.remove(request)
            self._batch.settle()
            self._on_end(request)

    def _on_first_token(self, seconds: float) -> None:
        """For a subclass, as is `_on_end`."""

    def _on_end(self, request: Request) -> None:
        pass
