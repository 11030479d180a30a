"""A request in progress, as its caller sees it."""

from collections.abc import Iterator
from types import TracebackType

from tokenleap.engine.batch import Batch
from tokenleap.engine.request import Request
from tokenleap.engine.results import FinishReason, Stats, Step


class Generation:
    """Made by `Engine.begin`. Call `step`, or iterate; `close` or `with` ends it early."""

    def __init__(self, batch: Batch, request: Request) -> None:
        self._batch = batch
        self._request = request
        self._open = True
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        """All that the steps have returned so far."""
        return "".join(self._pieces)

    @property
    def tokens(self) -> list[int]:
        return self._request.token_ids[self.stats.prompt_tokens :]

    @property
    def finish_reason(self) -> FinishReason | None:
        """None until the end, and for good if the generation was closed before it."""
        return self._request.finish_reason

    @property
    def stats(self) -> Stats:
        return self._request.stats

    def step(self) -> Step:
        """One round of drafting, verifying and committing. The first also reads the prompt."""
        if not self._open:
            return Step([], [], done=True)
        while not self._request.has_news:
            self._advance()
        step = self._request.take_step()
        self._pieces.append(step.text)
        if step.done:
            self.close()
        return step

    def close(self) -> None:
        if self._open:
            self._open = False
            self._batch.remove(self._request)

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
        while self._open:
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
