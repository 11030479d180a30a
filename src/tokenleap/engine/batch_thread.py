"""The thread that runs a core. It never waits for a client: each step's results go to queues."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from tokenleap.engine.core import EngineCore
from tokenleap.engine.job import Job
from tokenleap.engine.request import Request
from tokenleap.engine.results import Update
from tokenleap.errors import TokenleapError
from tokenleap.prefix_cache.keys import Sharing
from tokenleap.reporting import log


class EngineStoppedError(TokenleapError):
    """Every request gets it once the thread has ended."""


class Updates(asyncio.Queue[Update | Exception]):
    """A job's updates, in order. An exception ends all of its choices."""

    def __init__(self, cancel: Callable[[], object]) -> None:
        super().__init__()
        self.cancel = cancel  # It ends the job after the pass in progress, and does nothing to one that has ended.

    async def next(self) -> Update:
        """Raises the error of a choice that has failed."""
        update = await self.get()
        if isinstance(update, Exception):
            raise update
        if update.error:
            raise update.error
        return update


class BatchThread:
    """Once it is started, only its own thread steps the core."""

    def __init__(self, core: EngineCore) -> None:
        self._cause: str | None = None
        self._core = core
        self._listeners: dict[Job, Callable[[Update | Exception], None]] = {}
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tokenleap-batch", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        if self._thread is not threading.current_thread():  # The collector may call this from any thread.
            self._thread.join()
        self._cause = self._cause or "being closed"
        self._fail_all()

    @property
    def failure(self) -> Exception | None:
        return EngineStoppedError(f"the engine has stopped after {self._cause}") if self._cause else None

    async def submit(
        self,
        requests: Sequence[Request],
        executor: Executor | None = None,
        outputs: Mapping[int, Sequence[int]] | None = None,
    ) -> Updates:
        """Runs the requests as one job, whose grammars the `executor` compiles. The caller must cancel it."""
        if self.failure:
            raise self.failure
        loop, make = asyncio.get_running_loop(), partial(self._core.job, requests, outputs)
        job = await loop.run_in_executor(executor, make) if any(each.grammar for each in requests) else make()
        updates = Updates(partial(self._inbox.put, partial(self._drop, job)))

        def deliver(update: Update | Exception) -> None:
            with suppress(RuntimeError):  # The event loop has closed.
                loop.call_soon_threadsafe(updates.put_nowait, update)

        self._listeners[job] = deliver
        self._inbox.put(partial(self._core.add, job))
        if self.failure:  # It may have failed just before it could see this job.
            self._fail_all()
        return updates

    async def erase(self, sharing: Sharing, tokens: Sequence[int]) -> None:
        """`EngineCore.erase`, between two passes."""
        if self.failure:
            raise self.failure
        done: Future[None] = Future()

        def erase() -> None:
            self._core.erase(sharing, tokens)
            done.set_result(None)

        done.set_running_or_notify_cancel()  # It is carried out even if the caller stops waiting.
        self._inbox.put(erase)
        await asyncio.wrap_future(done)

    def _run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            log.exception("the engine has stopped")
            self._cause = type(error).__name__
            self._fail_all()

    def _fail_all(self) -> None:
        assert self.failure
        for job in list(self._listeners):
            if deliver := self._listeners.pop(job, None):
                deliver(self.failure)

    def _work(self) -> None:
        while True:
            while not self._core.busy or not self._inbox.empty():
                task = self._inbox.get()
                if task is None:
                    return
                task()
            self._step()

    def _step(self) -> None:
        for job, update in self._core.step():
            if update.tokens or update.over:
                self._listeners[job](update)

    def _drop(self, job: Job) -> None:
        self._listeners.pop(job, None)
        self._core.cancel(job)
