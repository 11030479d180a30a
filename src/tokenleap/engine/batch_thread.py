"""Runs a core on a step thread. Each step's results go to queues."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

from tokenleap.engine.core import EngineCore
from tokenleap.engine.job import Job
from tokenleap.engine.request import Request
from tokenleap.engine.results import Update
from tokenleap.engine.step_thread import Stepped, StepThread
from tokenleap.prefix_cache.keys import Sharing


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


class BatchThread(Stepped):
    """Once the thread has started, no other may step the core. `start` and `stop` are for a thread of its own."""

    def __init__(self, core: EngineCore, shared: StepThread | None = None) -> None:
        super().__init__(shared or StepThread())
        self._core = core
        self._listeners: dict[Job, Callable[[Update | Exception], None]] = {}

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._thread.stop()
        self.halt("being closed")

    def let_go(self) -> None:
        """Ends its requests, and drops the core. It must be called on the thread."""
        self.halt("being unloaded")
        del self._core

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
        updates = Updates(partial(self.post, partial(self._drop, job)))

        def deliver(update: Update | Exception) -> None:
            with suppress(RuntimeError):  # The event loop has closed.
                loop.call_soon_threadsafe(updates.put_nowait, update)

        self._listeners[job] = deliver
        self.post(partial(self._core.add, job))
        if self.failure:  # It may have failed just before it could see this job.
            self.fail_all()
        return updates

    async def erase(self, sharing: Sharing, tokens: Sequence[int]) -> None:
        """`EngineCore.erase`, between two passes."""
        if self.failure:
            raise self.failure
        await asyncio.wrap_future(self.post(partial(self._core.erase, sharing, tokens)))

    @property
    def busy(self) -> bool:
        return self._core.busy

    def step(self) -> None:
        for job, update in self._core.step():
            if update.tokens or update.over:
                self._listeners[job](update)

    def fail_all(self) -> None:
        assert self.failure
        for job in list(self._listeners):
            if deliver := self._listeners.pop(job, None):
                deliver(self.failure)

    def _drop(self, job: Job) -> None:
        self._listeners.pop(job, None)
        self._core.cancel(job)
