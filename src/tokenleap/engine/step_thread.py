"""The thread on which models take turns at their passes. It never waits for a client."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from tokenleap.errors import TokenleapError
from tokenleap.reporting import log


class EngineStoppedError(TokenleapError):
    """Every request for a model gets it once the model has stopped running."""


class Stepped(ABC):
    """A model's work. If a step or a task of its raises, it stops for good, and the other models go on."""

    def __init__(self, thread: "StepThread") -> None:
        self._thread = thread
        self._cause: str | None = None

    @property
    def failure(self) -> Exception | None:
        return EngineStoppedError(f"the engine has stopped after {self._cause}") if self._cause else None

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def step(self) -> None:
        """Runs one pass."""

    @abstractmethod
    def fail_all(self) -> None:
        """Gives `failure` to every request that it has. Any thread may call it."""

    def halt(self, cause: str) -> None:
        self._cause = self._cause or cause
        self.fail_all()

    def post(self, task: Callable[[], object]) -> Future[None]:
        """Runs the task between two passes, even if nobody waits for it. Once the model has stopped, none runs."""
        return self._thread.post(task, self)


class StepThread:
    """One pass runs at a time, so each has all of the processor, and its time is what the scheduler should measure.

    Of the models that have work, the one that has had the least time goes next.
    """

    def __init__(self) -> None:
        self._inbox: SimpleQueue[tuple[Callable[[], object], Stepped | None, Future[None]] | None] = SimpleQueue()
        self._seconds: dict[Stepped, float] = {}  # Only the models that have work are here.
        self._thread = threading.Thread(target=self._run, name="tokenleap-steps", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        if self._thread is not threading.current_thread():  # The collector may call this from any thread.
            self._thread.join()

    def post(self, task: Callable[[], object], owner: Stepped | None = None) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self._inbox.put((task, owner, done))
        return done

    def _run(self) -> None:
        while self._turn():  # Each turn has a frame of its own, so that an idle thread refers to no model.
            pass

    def _turn(self) -> bool:
        if self._seconds and self._inbox.empty():
            model, started = min(self._seconds, key=self._seconds.__getitem__), time.perf_counter()
            self._attempt(model.step, model)
            if model in self._seconds:
                self._seconds[model] += time.perf_counter() - started
            return True
        if (posted := self._inbox.get()) is None:
            return False
        task, owner, done = posted
        if failure := self._attempt(task, owner):
            done.set_exception(failure)
        else:
            done.set_result(None)
        return True

    def _attempt(self, work: Callable[[], object], owner: Stepped | None) -> BaseException | None:
        try:
            if not (owner and owner.failure):
                work()
        except BaseException as error:
            log.exception("the engine has stopped")
            if owner is None:
                return error
            owner.halt(type(error).__name__)
        if owner is None:
            return None
        if owner.failure or not owner.busy:
            self._seconds.pop(owner, None)
        elif owner not in self._seconds:  # A model saves up no time while it is idle.
            self._seconds[owner] = min(self._seconds.values(), default=0.0)
        return owner.failure
