"""A request in progress, as its caller sees it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import TracebackType

from tokenleap.api.results import Reader, Step
from tokenleap.chat.answer import Ending
from tokenleap.chat.tools import ToolCall
from tokenleap.engine.core import EngineCore
from tokenleap.engine.job import Job
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.results import Stats, Update
from tokenleap.errors import TokenleapError


class Generation:
    """Made by `Engine.begin`. Call `step`, or iterate; `close` or `with` ends it early."""

    def __init__(self, core: EngineCore, reader: Reader, lock: AbstractContextManager[object]) -> None:
        self._core, self._reader, self._lock = core, reader, lock
        self._job = core.job([reader.request])
        self._open = True
        self._thread = threading.current_thread()  # This is the last one that used it.
        self._taken_over = False
        self._latest: Update
        core.add(self._job)
        self._advance(core.admit)

    @property
    def text(self) -> str:
        """All that the steps have returned so far."""
        return self._reader.text

    @property
    def content(self) -> str:
        return self._reader.answer.text("content")

    @property
    def reasoning(self) -> str:
        return self._reader.answer.text("reasoning")

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._reader.answer.calls

    @property
    def logprobs(self) -> list[TokenLogprobs] | None:
        return self._reader.logprobs

    @property
    def tokens(self) -> list[int]:
        return list(self._reader.answer.tokens)

    @property
    def finish_reason(self) -> Ending | None:
        """None until the end, and for good if the generation was closed before it."""
        return self._reader.answer.finish_reason

    @property
    def stats(self) -> Stats:
        return self._reader.answer.stats

    def step(self) -> Step:
        """One round of drafting, verifying and committing. The first also reads the prompt."""
        with self._lock:
            self._thread = threading.current_thread()
            if self._taken_over:
                raise TokenleapError(
                    "another thread's request on this engine ended the generation; "
                    "use generate, at which threads take turns, or an engine for each thread"
                )
            if not self._open:
                return Step.after_the_end()
            while not self._has_news:
                self._advance(self._core.step)
            step, self._latest = self._reader.add(self._latest), self._latest._replace(tokens=[])
            if step.done:
                self.close()
            return step

    def close(self) -> None:
        with self._lock:
            if self._open:
                self._open = False
                self._core.cancel(self._job)

    def _give_way(self) -> None:
        """To the engine's next request."""
        self._taken_over = self._open and self._thread is not threading.current_thread()
        self.close()

    @property
    def _has_news(self) -> bool:
        return bool(self._latest.tokens) or self._latest.over

    def _advance(self, work: Callable[[], list[tuple[Job, Update]]]) -> None:
        try:
            ((_, self._latest),) = work()
            self._reader.answer.stats = self._latest.stats
            if self._latest.error:
                raise self._latest.error
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Step]:
        while self._open or self._taken_over:
            yield self.step()

    def __enter__(self) -> "Generation":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


def read_prompt(generation: Generation) -> Iterator[int]:
    """For a progress bar: reads a new generation's prompt, and yields how many of its tokens have been read so far."""
    while not generation._has_news:
        generation._advance(generation._core.step)
        yield generation._latest.num_read
