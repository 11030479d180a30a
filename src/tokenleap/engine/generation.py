"""A request in progress, as its caller sees it."""

from collections.abc import Iterator
from types import TracebackType

from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.request import Request
from tokenleap.engine.results import FinishReason, Stats, Step


class Generation:
    """Made by `Engine.begin`. Call `step`, or iterate; `close` or `with` ends it early."""

    def __init__(self, loop: DecodeLoop, request: Request) -> None:
        self._loop = loop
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
        request = self._request
        try:
            while not request.finish_reason:
                self._loop.step([request])
                if request.error:
                    raise request.error
                if request.decoding:
                    break
        except BaseException:
            self.close()
            raise
        step = request.take_step()
        self._pieces.append(step.text)
        if step.done:
            self.close()
        return step

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.release(self._request)

    def __iter__(self) -> Iterator[Step]:
        while self._open:
            yield self.step()

    def __enter__(self) -> "Generation":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
