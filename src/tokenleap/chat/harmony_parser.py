"""Splits gpt-oss's output by the headers of its messages."""

from typing import Literal

from tokenleap.chat.parser import OutputParser, State
from tokenleap.chat.tool_formats.base import ToolFormat
from tokenleap.chat.tools import ToolSet
from tokenleap.checkpoints.harmony import START

_BODY = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", _BODY)
_HEADER_STARTS = (*_HEADER_MARKERS, "to=")


class HarmonyParser(OutputParser):
    """A message to a tool is a call, one on the analysis channel is reasoning, and any other is content.

    The body of a call that cannot be made is content too. No header ever is.
    """

    def __init__(self, tools: ToolSet, tool_format: ToolFormat, *, in_header: bool, bound: bool = False) -> None:
        super().__init__(None, tools, tool_format)
        self._bound = bound
        self._state = self._in_header if in_header else self._in_body
        self._kind: Literal["reasoning", "content"] = "content"
        self._gaps = {"reasoning": "", "content": ""}  # Each goes before the next text of its kind.
        self._kinds_said: set[str] = set()
        self._header = ""

    def _in_header(self) -> State | None:
        text = self._buffer.lstrip()
        if not self._last and any(start.startswith(text) for start in _HEADER_STARTS):
            return None
        self._kind = "content"
        if not text.startswith(_HEADER_STARTS):
            return self._in_body if text else None
        header, found, body = text.partition(_BODY)
        if not found:
            return None  # A header that is cut short says nothing.
        self._header, self._buffer = header.removeprefix(START), body
        if "to=" in header and ("to=assistant" not in header or "assistant" in self._tools.callable):
            return self._in_addressed
        self._kind = "reasoning" if "analysis" in header else "content"
        return self._in_body

    def _in_body(self) -> State | None:
        """A model may start its next header without ending this message."""
        if self._bound and self._kind == "content" and self._buffer:
            return self._in_plain_text
        text, found = self._take_before([*_ENDS, *_HEADER_MARKERS])
        self._say(text)
        return self._after_message() if found else None

    def _in_addressed(self) -> State | None:
        """It waits for the answer's end, which a call normally is, since an argument may spell any marker."""
        if not self._last:
            return None
        reading = self._read(self._header + _BODY + self._buffer, ended=True)
        if not reading or not self._make(reading.calls[0]):
            return self._in_body
        self._buffer = reading.rest
        return self._after_message()

    def _say(self, text: str) -> None:
        if text:
            self._add(self._kind, self._gaps[self._kind] + text)
            self._gaps[self._kind] = ""
            self._kinds_said.add(self._kind)

    def _after_message(self) -> State:
        text = self._buffer.lstrip()
        self._buffer = next((text.removeprefix(end) for end in _ENDS if text.startswith(end)), text)
        self._gaps |= dict.fromkeys(self._kinds_said, "\n\n")
        return self._in_header
