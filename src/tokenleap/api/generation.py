"""A request in progress, as its caller sees it."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import TracebackType

from tokenleap.api.results import FinishReason, Reader, Step, ToolCall
from tokenleap.engine.batch import Batch
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.results import Stats
from tokenleap.errors import TokenleapError


class Generation:
    """Made by `Engine.begin`. Call `step`, or iterate; `close` or `with` ends it early."""

    def __init__(self, batch: Batch, reader: Reader, lock: AbstractContextManager[object]) -> None:
        self._batch, self._reader, self._request, self._lock = batch, reader, reader.request, lock
        self._open = True
        self._thread = threading.current_thread()  # the last that used it
        self._taken_over = False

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
        return self._reader.tool_calls

    @property
    def logprobs(self) -> list[TokenLogprobs] | None:
        return self._reader.logprobs

    @property
    def tokens(self) -> list[int]:
        return self._reader.tokens

    @property
    def finish_reason(self) -> FinishReason | None:
        """None until the end, and for good if the generation was closed before it."""
        return self._reader.answer.finish_reason

    @property
    def stats(self) -> Stats:
        return self._request.stats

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
                return Step([], [], done=True)
            while not self._request.has_news:
                self._advance()
            step = self._reader.read()
            if step.done:
                self.close()
            return step

    def close(self) -> None:
        with self._lock:
            if self._open:
                self._open = False
                self._batch.remove(self._request)

    def _give_way(self) -> None:
        """To the engine's next request."""
        self._taken_over = self._open and self._thread is not threading.current_thread()
        self.close()

    def _advance(self) -> bool:
        """Runs one pass. Returns whether the prompt has been read."""
        try:
            self._batch.step()
            if self._request.error:
                raise self._request.error
        except BaseException:
            self.close()
            raise
        return self._request.decoding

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
    while not generation._advance():
        yield len(generation._request.sequence.cache.tokens)
