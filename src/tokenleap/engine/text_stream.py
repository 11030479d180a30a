"""Turns tokens into text that is safe to show: whole characters, and nothing from a stop string on."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from tokenleap.backends.cache import common_prefix
from tokenleap.checkpoints.reasoning import Reasoning


class Span(NamedTuple):
    text: str
    drafter: str | None  # It is None where the target's token had not been proposed.


class TextStream:
    """With `reasoning`, stop strings apply only from the first character of the answer that follows it.

    The bytes at the answer's start are left out for as long as they spell `unshown`.
    """

    def __init__(self, stops: Sequence[str], reasoning: Reasoning | None = None, unshown: bytes = b"") -> None:
        self._stops, self._unshown = stops, unshown
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held: list[Span] = []  # This text may yet turn out to start a stop string or a tag.
        if reasoning and reasoning.answer_header:
            reasoning = Reasoning("", reasoning.answer_header, begun=True)
        self._reasoning = reasoning if stops else None  # It becomes None once the reasoning is over.
        self._in_gap_after_reasoning = False
        self.stopped_at: str | None = None

    def push(self, piece: bytes, drafter: str | None = None, *, last: bool = False) -> list[Span]:
        """Takes one token's bytes, and returns the text that has become certain."""
        if self._unshown and piece:
            count = common_prefix(piece, self._unshown)
            piece, self._unshown = piece[count:], self._unshown[count:] if count == len(piece) else b""
        self._held.append(Span(self._decoder.decode(piece, last), drafter))
        text = "".join(span.text for span in self._held)
        start = self._skip_reasoning(text, last)
        if self._reasoning:
            return self._release(len(text) if last else start)
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop, start)) >= 0]:
            end, self.stopped_at = min(found)
            return self._release(end)
        open_ends = (at for at in range(start, len(text)) for stop in self._stops if stop.startswith(text[at:]))
        return self._release(len(text) if last else next(open_ends, len(text)))

    def _skip_reasoning(self, text: str, last: bool) -> int:
        """How much of the held text is certainly not the answer's."""
        start = 0
        if (tags := self._reasoning) and not tags.begun:
            if text.lstrip().startswith(tags.opener):
                self._reasoning = tags._replace(begun=True)
            elif tags.opener.startswith(text.lstrip()) and not last:
                return 0
            else:
                self._reasoning = None
        if tags := self._reasoning:
            if tags.closer not in text:
                return next(at for at in range(len(text) + 1) if tags.closer.startswith(text[at:]))
            start, self._reasoning, self._in_gap_after_reasoning = (
                text.index(tags.closer) + len(tags.closer),
                None,
                True,
            )
        if self._in_gap_after_reasoning:
            start = len(text) - len(text[start:].lstrip())
            self._in_gap_after_reasoning = start == len(text)
        return start

    def _release(self, length: int) -> list[Span]:
        released, held = [], []
        for text, drafter in self._held:
            released.append(Span(text[:length], drafter))
            held.append(Span(text[length:], drafter))
            length = max(length - len(text), 0)
        self._held = [span for span in held if span.text]
        return [span for span in released if span.text]
