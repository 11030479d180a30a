"""Runs an encoder's jobs on a step thread."""

import asyncio
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial

from tokenleap.engine.embedding import EmbeddingCore, EmbeddingJob
from tokenleap.engine.step_thread import Stepped, StepThread


class EmbeddingWorker(Stepped):
    """Its jobs take turns, a pass each, so that a query does not wait for a whole collection."""

    num_cores = 1

    def __init__(self, core: EmbeddingCore, thread: StepThread) -> None:
        super().__init__(thread)
        self.core = core
        self._jobs: dict[EmbeddingJob, Future[None]] = {}  # The one whose turn is next comes first.

    async def run(self, job: EmbeddingJob) -> None:
        """Returns when the job is done. Cancelling the call ends it after the pass in progress."""
        done: Future[None] = Future()
        try:
            await asyncio.wrap_future(self.post(partial(self._jobs.__setitem__, job, done)))
            await asyncio.wrap_future(done)
        finally:
            done.cancel()

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def step(self) -> None:
        done = self._jobs.pop(job := next(iter(self._jobs)))
        with suppress(InvalidStateError):  # It was cancelled during the pass.
            try:
                if not job.done and not done.cancelled():
                    job.step()
            except Exception as error:
                done.set_exception(error)
            if job.done:
                done.set_result(None)
        if not done.done():
            self._jobs[job] = done

    def fail_all(self) -> None:
        for done in [*self._jobs.values()]:
            with suppress(InvalidStateError):
                done.set_exception(self.failure)
        self._jobs.clear()

    def let_go(self) -> None:
        """Ends its jobs, and drops the core. It must be called on the thread."""
        self.halt("being unloaded")
        del self.core
