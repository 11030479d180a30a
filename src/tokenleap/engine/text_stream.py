"""Turns tokens into text that is safe to show: whole characters, and nothing from a stop string on."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple


class Span(NamedTuple):
    text: str
    drafter: str | None  # None where the target's token had not been proposed


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held: list[Span] = []  # text that may yet turn out to start a stop string
        self.stopped = False

    def push(self, piece: bytes, drafter: str | None = None, *, last: bool = False) -> list[Span]:
        """Takes one token's bytes, and returns the text that has become certain."""
        self._held.append(Span(self._decoder.decode(piece, last), drafter))
        text = "".join(span.text for span in self._held)
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.stopped = bool(found)
        if found or last:
            return self._release(min(found, default=len(text)))
        open_ends = (at for at in range(len(text)) for stop in self._stops if stop.startswith(text[at:]))
        return self._release(next(open_ends, len(text)))

    def _release(self, length: int) -> list[Span]:
        released, held = [], []
        for text, drafter in self._held:
            released.append(Span(text[:length], drafter))
            held.append(Span(text[length:], drafter))
            length = max(length - len(text), 0)
        self._held = [span for span in held if span.text]
        return [span for span in released if span.text]
