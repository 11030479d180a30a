"""One answer as it arrives: a sequence of parts, each of which starts, grows and ends before the next starts."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tokenleap.chat.parser import OutputParser, ToolCall
from tokenleap.engine.request import Request
from tokenleap.engine.results import FinishReason

PartKind: TypeAlias = Literal["reasoning", "content", "call"]


@dataclass(eq=False)
class Part:
    index: int
    kind: PartKind
    text: str = ""  # of a call, its arguments
    call: ToolCall | None = None


class Event(NamedTuple):
    kind: Literal["start", "text", "end"]
    part: Part
    text: str = ""  # what the part has gained


class Answer:
    """A `silent` one is for a request that only reads its prompt: the one token that the engine picks is dropped."""

    def __init__(self, request: Request, parser: OutputParser, *, silent: bool = False) -> None:
        self.request, self.silent = request, silent
        self.parts: list[Part] = []
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self.reasoning_tokens = 0  # to within one step's
        self._parser = parser
        self._open: Part | None = None
        self._num_tokens = 0

    @property
    def calls(self) -> list[ToolCall]:
        return [part.call for part in self.parts if part.call]

    @property
    def generated(self) -> int:
        return 0 if self.silent else self.request.stats.generated

    def text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def push(self, text: str, num_tokens: int, finish_reason: FinishReason | None) -> list[Event]:
        """Takes what one step of the engine has added."""
        if self.silent:
            self.finish_reason = finish_reason and "length"
            return []
        events: list[Event] = []
        self._num_tokens += num_tokens
        for piece in self._parser.push(text, last=finish_reason is not None):
            if not self._open or self._open.kind != piece.kind or piece.call:
                events += self._close()
                self._open = Part(len(self.parts), piece.kind, call=piece.call)
                self.parts.append(self._open)
                events.append(Event("start", self._open))
            self._open.text += piece.text
            events.append(Event("text", self._open, piece.text))
            if piece.call:
                events += self._close()
            elif piece.kind == "reasoning":
                self.reasoning_tokens = self._num_tokens
        if finish_reason:
            self.finish_reason = "tool_calls" if self.calls and finish_reason == "stop" else finish_reason
            events += self._close()
        return events

    def _close(self) -> list[Event]:
        part, self._open = self._open, None
        return [Event("end", part)] if part else []
