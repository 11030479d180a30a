"""Splits gpt-oss's output by the headers of its messages."""

from typing import Literal

from tokenleap.chat.parser import OutputParser, State
from tokenleap.chat.tool_formats.base import ToolFormat
from tokenleap.chat.tools import ToolSet
from tokenleap.checkpoints.harmony import START

_BODY, _END = "<|message|>", "<|end|>"
_HEADER_STARTS = (START, "<|channel|>", "to=")


class HarmonyParser(OutputParser):
    """A message with a recipient is a call, one on the analysis channel is reasoning, and any other is content."""

    def __init__(self, tools: ToolSet, tool_format: ToolFormat) -> None:
        super().__init__(None, tools, tool_format)
        self._state = self._in_header
        self._kind: Literal["reasoning", "content"] = "content"
        self._gaps = {"reasoning": "", "content": ""}  # what goes before the next text of each kind
        self._said: set[str] = set()

    def _in_header(self) -> State | None:
        text = self._buffer.lstrip()
        if not self._last and any(start.startswith(text) for start in _HEADER_STARTS):
            return None
        self._kind = "content"
        if not text.startswith(_HEADER_STARTS):
            return self._in_body if text else None
        header, found, body = text.partition(_BODY)
        if not found:
            return None  # a header that is cut short says nothing
        if "to=" in header:
            self._buffer = text.removeprefix(START)
            return self._in_addressed
        self._kind, self._buffer = "reasoning" if "analysis" in header else "content", body
        return self._in_body

    def _in_body(self) -> State | None:
        text, found = self._take_before([_END])
        self._say(text)
        if not found:
            return None
        self._buffer = self._buffer.lstrip().removeprefix(_END)
        return self._after_message()

    def _in_addressed(self) -> State | None:
        text, found, rest = self._buffer.partition(_END)
        if not found and not self._last:
            return None
        if not (self._format and self._emit_calls(text)):
            self._say(text)
        self._buffer = rest
        return self._after_message()

    def _say(self, text: str) -> None:
        if text:
            self._add(self._kind, self._gaps[self._kind] + text)
            self._gaps[self._kind] = ""
            self._said.add(self._kind)

    def _after_message(self) -> State:
        self._gaps |= dict.fromkeys(self._said, "\n\n")
        return self._in_header
