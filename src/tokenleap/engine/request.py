"""One request's text and stop rules, and the caches that it occupies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenleap.backends.cache import Cache
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.results import FinishReason, Stats, Step
from tokenleap.engine.sampling import Sampler, Sampling
from tokenleap.engine.text_stream import Span, TextStream


@dataclass(eq=False)
class Slot:
    """What the target and each drafter hold of one sequence. It outlives a request, so its prefix can be reused."""

    cache: Cache
    states: list[Any]


class Request:
    """`text` is the prompt and the output so far. While decoding, all but its last token are in the slot's cache."""

    slot: Slot

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], max_tokens: int, sampling: Sampling, stops: Sequence[str]
    ) -> None:
        self.text = list(prompt)
        self.sampler = Sampler(sampling, len(prompt))
        self.stats = Stats(len(prompt), self.sampler.seed)
        self.end_tokens = tokenizer.end_tokens
        self.max_tokens = max_tokens
        self.finish_reason: FinishReason | None = None
        self.snapshots: list[int] = []  # lengths at which prefill pauses for the cache to take one
        self._tokenizer = tokenizer
        self._stream = TextStream(stops)
        self._new_tokens: list[int] = []
        self._new_spans: list[Span] = []

    @property
    def decoding(self) -> bool:
        return self.stats.generated > 0

    @property
    def remaining(self) -> int:
        return self.max_tokens - self.stats.generated

    def emit(self, token: int, drafter: str | None) -> None:
        """Takes the target's next token, which may end the request."""
        if token in self.end_tokens:
            self._new_spans += self._stream.push(b"", last=True)
            self.finish_reason = "stop"
            return
        self.text.append(token)
        self._new_tokens.append(token)
        self.stats.generated += 1
        if drafter:
            self.stats.by_drafter[drafter].accepted += 1
        self._new_spans += self._stream.push(self._tokenizer.piece(token), drafter, last=not self.remaining)
        if self._stream.stopped:
            self.finish_reason = "stop"
        elif not self.remaining:
            self.finish_reason = "length"

    def take_step(self) -> Step:
        """All that has been emitted since the last call."""
        step = Step(self._new_tokens, self._new_spans, self.finish_reason is not None)
        self._new_tokens, self._new_spans = [], []
        return step
