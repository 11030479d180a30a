"""One answer as it arrives: a sequence of parts, each of which starts, grows and ends before the next starts."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tokenleap.chat.parser import OutputParser, Piece
from tokenleap.chat.tools import ToolCall
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.request import Request
from tokenleap.engine.results import Stats, Update

PartKind: TypeAlias = Literal["reasoning", "content", "call"]
Ending: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(eq=False)
class Part:
    index: int
    kind: PartKind
    text: str = ""  # For a call it is the arguments, as JSON.
    call: ToolCall | None = None


class Event(NamedTuple):
    kind: Literal["start", "text", "end"]
    part: Part
    text: str = ""  # The part has gained this.


class Answer:
    """A `silent` one is for a request that only reads its prompt: the one token that the core picks is dropped."""

    def __init__(self, request: Request, parser: OutputParser, *, silent: bool = False) -> None:
        self.request, self.silent = request, silent
        self.parts: list[Part] = []
        self.tokens: list[int] = []
        self.stats = Stats(len(request.tokens), request.sampling.seed or 0)
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.finish_reason: Ending | None = None
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._parser = parser
        self._open: Part | None = None

    @property
    def calls(self) -> list[ToolCall]:
        return [part.call for part in self.parts if part.call]

    @property
    def generated(self) -> int:
        return 0 if self.silent else len(self.tokens)

    def text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def add(self, update: Update) -> list[Event]:
        finish_reason = update.finish_reason
        self.stats, self.stop_string = update.stats, update.stop_string
        self.tokens += update.tokens
        if update.prompt_logprobs is not None:
            self.prompt_logprobs = update.prompt_logprobs
        if self.silent:
            self.finish_reason = finish_reason and "length"
            return []
        events: list[Event] = []
        for piece in self._pieces(update):
            if not self._open or self._open.kind != piece.kind or piece.call:
                events += self._close()
                self._open = Part(len(self.parts), piece.kind, call=piece.call)
                self.parts.append(self._open)
                events.append(Event("start", self._open))
            self._open.text += piece.text
            events.append(Event("text", self._open, piece.text))
            if piece.call:
                events += self._close()
        if finish_reason:
            self.finish_reason = "tool_calls" if self.calls and finish_reason == "stop" else finish_reason
            events += self._close()
        return events

    def _pieces(self, update: Update) -> list[Piece]:
        """The parser gets a span at a time, so that the count of reasoning's tokens does not depend on the drafts."""
        pushes = [(span.text, count, False) for span, count in zip(update.spans, update.span_counts, strict=True)]
        if update.finish_reason:
            pushes.append(("", len(self.tokens), True))
        pieces: list[Piece] = []
        for text, count, last in pushes:
            for piece in self._parser.push(text, last=last):
                if piece.kind == "reasoning":
                    self.reasoning_tokens = count
                if pieces and pieces[-1].kind == piece.kind != "call":
                    piece = piece._replace(text=pieces.pop().text + piece.text)
                pieces.append(piece)
        return pieces

    def _close(self) -> list[Event]:
        part, self._open = self._open, None
        return [Event("end", part)] if part else []
