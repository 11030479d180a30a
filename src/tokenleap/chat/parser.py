"""Splits the model's output, as it arrives, into reasoning, content and tool calls."""

import json
import secrets
import string
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

from tokenleap.chat.tool_formats.base import ParsedCall, ToolFormat
from tokenleap.chat.tools import NO_TOOLS, ToolCall, ToolSet
from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.engine.schemas.alternatives import Alternatives
from tokenleap.errors import OptionError

_MAX_ATTEMPTS = 64  # each may read all of the answer
State: TypeAlias = Callable[[], "State | None"]


class Piece(NamedTuple):
    """More of the answer. A call appears whole, once it is complete, with its arguments as JSON in `text`."""

    kind: Literal["reasoning", "content", "call"]
    text: str
    call: ToolCall | None = None


class OutputParser:
    """Parses one answer. The result does not depend on how the text is cut into pieces.

    Text that looks like a call but is malformed, cut short, names no given tool or breaks a strict one's schema is
    content. With no arguments, the parser returns all text as content.

    It is a state machine: start -> reasoning -> content <-> call. Each state moves the text that it is certain of from
    `_buffer` to `_pieces`, and returns the next state, or None to wait for more text.
    """

    def __init__(
        self, reasoning: Reasoning | None = None, tools: ToolSet = NO_TOOLS, tool_format: ToolFormat | None = None
    ) -> None:
        self._markers = reasoning
        self._tools = tools
        self._format = tool_format if tools else None
        self._openers = [self._format.opener, *self._format.other_openers] if self._format else []
        self._content_began = False
        self._attempts = 0  # at reading a call, that have failed
        self._state: State = self._in_content
        if reasoning:
            self._state = self._in_reasoning if reasoning.begun else self._at_start
        self._skip_space = bool(reasoning and reasoning.begun)  # white space after a marker belongs to the marker
        self._buffer = ""
        self._searched = 0  # characters of the current call that have been searched for its closer
        self._last = False
        self._pieces: list[Piece] = []
        self._num_calls = 0

    def push(self, text: str, *, last: bool) -> list[Piece]:
        """`last` says that the answer ends with `text`, so that nothing is held back."""
        self._buffer += text
        self._last, self._pieces = last, []
        while True:
            if self._skip_space:
                self._buffer = self._buffer.lstrip()
                self._skip_space = not self._buffer
            next_state = self._state()
            if next_state is None:
                return self._pieces
            self._state = next_state

    def _at_start(self) -> State | None:
        assert self._markers
        opener, text = self._markers.opener, self._buffer.lstrip()
        if text.startswith(opener):
            self._buffer, self._skip_space = text[len(opener) :], True
            return self._in_reasoning
        return None if opener.startswith(text) and not self._last else self._in_content

    def _in_reasoning(self) -> State | None:
        assert self._markers
        closer = self._markers.closer
        text, found = self._take_before([closer, *self._openers])
        self._add("reasoning", text.rstrip() if self._last and not found else text)
        if not found:
            return None
        if not self._buffer.lstrip().startswith(closer):
            return self._at_call_in_reasoning
        self._buffer, self._skip_space = self._buffer.lstrip()[len(closer) :], True
        return self._at_answer_tag if self._markers.answer_tags else self._in_content

    def _at_answer_tag(self) -> State | None:
        assert self._markers and self._markers.answer_tags
        opener = self._markers.answer_tags[0]
        if self._buffer.startswith(opener):
            self._buffer, self._skip_space = self._buffer[len(opener) :], True
            return self._in_answer_tags
        return None if opener.startswith(self._buffer) and not self._last else self._in_content

    def _in_answer_tags(self) -> State | None:
        assert self._markers and self._markers.answer_tags
        closer = self._markers.answer_tags[1]
        text, found = self._take_before([closer])
        self._add("content", text)
        if found:
            self._buffer = self._buffer.lstrip()[len(closer) :]
        return self._in_content if found else None

    def _at_call_in_reasoning(self) -> State | None:
        """It is only thought of if the reasoning is closed later, and made if the answer ends first."""
        assert self._markers
        text, closer, _ = self._buffer.partition(self._markers.closer)
        if not closer and not self._last:
            return None
        pieces = [] if closer else OutputParser(None, self._tools, self._format).push(text, last=True)
        self._buffer = self._buffer[len(text) :]
        if any(piece.call for piece in pieces):
            self._pieces += pieces
        else:
            self._add("reasoning", text.rstrip())
        return self._in_reasoning

    def _in_content(self) -> State | None:
        if not self._format:
            self._add("content", self._buffer)
            self._buffer = ""
            return None
        if not self._content_began:
            start, openers = self._buffer.lstrip(), self._format.untagged_openers
            if not self._last and any(opener.startswith(start) for opener in openers):
                return None
            self._content_began = True
            if start.startswith(openers):
                return self._in_call
        text, found = self._take_before(self._openers)
        self._add("content", text)
        self._searched = 0
        return self._in_call if found else None

    def _in_call(self) -> State | None:
        assert self._format
        closer = self._format.closer
        while closer and (at := self._buffer.find(closer, self._searched)) >= 0:
            self._searched = at + len(closer)  # if the call does not parse, this closer may be in one of its strings
            if self._emit_calls(self._buffer[:at]):
                self._buffer, self._skip_space = self._buffer[self._searched :], True
                return self._in_content
        if not self._last:
            return None
        if self._format.ends_by_itself and self._emit_calls(self._buffer):
            self._buffer = ""
            return None
        skipped = len(self._buffer) - len(self._buffer.lstrip()) + 1  # a good call may follow this one
        self._add("content", self._buffer[:skipped])
        self._buffer = self._buffer[skipped:]
        return self._in_content

    def _emit_calls(self, text: str) -> bool:
        """Adds the calls in `text`. Returns False, and adds none, unless all are valid."""
        assert self._format
        try:
            parsed = self._format.parse(text.strip(), self._tools.schema_of) if self._attempts < _MAX_ATTEMPTS else []
            written = [json.dumps(call.arguments, ensure_ascii=False, allow_nan=False) for call in parsed]
            calls = [Piece("call", w, ToolCall(_new_call_id(), *call)) for w, call in zip(written, parsed, strict=True)]
            "".join(written).encode()  # an escape can spell half of a surrogate pair
            valid = bool(calls) and all(map(self._may_be_made, parsed))
        except (ValueError, RecursionError):
            valid = False
        if not valid:
            self._attempts += 1
            return False
        calls = calls if self._tools.allows_several_calls else calls[: 1 - self._num_calls]
        self._pieces += calls
        self._num_calls += len(calls)
        return True

    def _may_be_made(self, call: ParsedCall) -> bool:
        """A strict tool's call is checked, since one that is framed in another way has not met the grammar."""
        tool = self._tools.callable.get(call.name)
        if tool and tool.strict and (schema := self._tools.schema_of(call.name)):
            with suppress(OptionError):  # it is too complex to check
                return Alternatives(schema).fits(call.arguments, schema.root)
        return tool is not None

    def _add(self, kind: Literal["reasoning", "content"], text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))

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
