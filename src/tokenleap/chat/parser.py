"""Splits the model's output, as it arrives, into reasoning, content and tool calls."""

import json
import secrets
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tokenleap.chat.tool_formats.base import ToolFormat
from tokenleap.chat.tools import NO_TOOLS, ToolSet
from tokenleap.checkpoints.reasoning import Reasoning

_State: TypeAlias = Callable[[], "_State | None"]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass
class Delta:
    """What one piece of text added to the answer. A call appears whole, once it is complete."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class OutputParser:
    """Parses one answer. The result does not depend on how the text is cut into pieces.

    Text that looks like a call but is malformed, cut short or names no given tool is content. With no arguments, the
    parser returns all text as content.

    It is a state machine: start -> reasoning -> content <-> call. Each state moves the text that it is certain of from
    `_buffer` to `_delta`, and returns the next state, or None to wait for more text.
    """

    def __init__(
        self, reasoning: Reasoning | None = None, tools: ToolSet = NO_TOOLS, tool_format: ToolFormat | None = None
    ) -> None:
        self._markers = reasoning
        self._tools = tools
        self._format = tool_format if tools else None
        self._state: _State = self._in_content
        if reasoning:
            self._state = self._in_reasoning if reasoning.begun else self._at_start
        self._skip_space = bool(reasoning and reasoning.begun)  # white space after a marker belongs to the marker
        self._buffer = ""
        self._searched = 0  # characters of the current call that have been searched for its closer
        self._last = False
        self._delta = Delta()
        self._num_calls = 0

    def push(self, text: str, *, last: bool) -> Delta:
        """`last` says that the answer ends with `text`, so that nothing is held back."""
        self._buffer += text
        self._last, self._delta = last, Delta()
        while True:
            if self._skip_space:
                self._buffer = self._buffer.lstrip()
                self._skip_space = not self._buffer
            next_state = self._state()
            if next_state is None:
                return self._delta
            self._state = next_state

    def _at_start(self) -> _State | None:
        assert self._markers
        opener, text = self._markers.opener, self._buffer.lstrip()
        if text.startswith(opener):
            self._buffer, self._skip_space = text[len(opener) :], True
            return self._in_reasoning
        return None if opener.startswith(text) and not self._last else self._in_content

    def _in_reasoning(self) -> _State | None:
        assert self._markers
        closer = self._markers.closer
        text, found = self._take_before([closer])
        self._delta.reasoning += text.rstrip() if self._last else text
        if not found:
            return None
        self._buffer, self._skip_space = self._buffer.lstrip()[len(closer) :], True
        return self._in_content

    def _in_content(self) -> _State | None:
        if not self._format:
            self._delta.content += self._buffer
            self._buffer = ""
            return None
        text, found = self._take_before([self._format.opener, *self._format.other_openers])
        self._delta.content += text
        self._searched = 0
        return self._in_call if found else None

    def _in_call(self) -> _State | None:
        assert self._format
        closer = self._format.closer
        while closer and (at := self._buffer.find(closer, self._searched)) >= 0:
            self._searched = at + len(
                closer
            )  # if the call does not parse, this closer may be inside one of its strings
            if self._emit_calls(self._buffer[:at]):
                self._buffer, self._skip_space = self._buffer[self._searched :], True
                return self._in_content
        if self._last:
            if closer or not self._emit_calls(self._buffer):
                self._delta.content += self._buffer
            self._buffer = ""
        return None

    def _emit_calls(self, text: str) -> bool:
        """Adds the calls in `text` to the delta. Returns False, and adds none, unless all are valid."""
        assert self._format
        try:
            calls = [
                ToolCall(_new_call_id(), name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
                for name, arguments in self._format.parse(text.lstrip(), self._tools.schemas)
            ]
        except (ValueError, RecursionError):
            return False
        if not all(call.name in self._tools.schemas for call in calls):
            return False
        calls = calls if self._tools.allows_several_calls else calls[: 1 - self._num_calls]
        self._delta.tool_calls += calls
        self._num_calls += len(calls)
        return True

    def _take_before(self, markers: Sequence[str]) -> tuple[str, bool]:
        """Removes and returns the text before the first marker, and whether a whole marker was found.

        White space before the marker stays in the buffer, as does an ending that may still become a marker.
        """
        buffer = self._buffer
        found = [at for marker in markers if (at := buffer.find(marker)) >= 0]
        if self._last and not found:
            self._buffer = ""
            return buffer, False
        tail = range(max(len(buffer) - max(map(len, markers)), 0), len(buffer))
        partial_markers = (at for at in tail for marker in markers if marker.startswith(buffer[at:]))
        text = buffer[: min(found) if found else next(partial_markers, len(buffer))].rstrip()
        self._buffer = buffer[len(text) :]
        return text, bool(found)


def _new_call_id() -> str:
    """Nine letters, since Mistral's templates reject an id of any other length when it comes back in the history."""
    return "".join(secrets.choice(string.ascii_letters) for _ in range(9))
