"""Splits an answer, as it arrives, into reasoning, content and tool calls."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.server.tools.toolbox import Toolbox


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # each one's name, and its arguments as JSON


class Splitter:
    """The parts never depend on how the text was cut. What looks like a call and is none stays content.

    Each state takes what it is sure of from `_held`, and returns the next state, or None to wait for more text.
    """

    def __init__(self, reasoning: Reasoning | None, toolbox: Toolbox | None) -> None:
        self._reasoning = reasoning
        self._toolbox = toolbox
        self._state: Callable[[], object] = self._content
        if reasoning:
            self._state = self._thought if reasoning.begun else self._start
        self._trim = bool(reasoning and reasoning.begun)  # whether white space that comes next belongs to a marker
        self._held = ""
        self._searched = 0  # how much of a call has been searched for its closer
        self._last = False
        self._parts = Parts()
        self.num_calls = 0

    def push(self, text: str, *, last: bool) -> Parts:
        self._held += text
        self._last, self._parts = last, Parts()
        while True:
            if self._trim:
                self._held = self._held.lstrip()
                self._trim = not self._held
            following = self._state()
            if not callable(following):
                return self._parts
            self._state = following

    def _start(self) -> object:
        assert self._reasoning
        opener, text = self._reasoning.opener, self._held.lstrip()
        if text.startswith(opener):
            self._held, self._trim = text[len(opener) :], True
            return self._thought
        return None if opener.startswith(text) and not self._last else self._content

    def _thought(self) -> object:
        assert self._reasoning
        closer = self._reasoning.closer
        text, found = self._take_before([closer])
        self._parts.reasoning += text.rstrip() if self._last else text
        if not found:
            return None
        self._held, self._trim = self._held.lstrip()[len(closer) :], True
        return self._content

    def _content(self) -> object:
        if not self._toolbox:
            self._parts.content += self._held
            self._held = ""
            return None
        form = self._toolbox.format
        text, found = self._take_before([form.opener, *form.other_openers])
        self._parts.content += text
        self._searched = 0
        return self._call if found else None

    def _call(self) -> object:
        assert self._toolbox
        closer = self._toolbox.format.closer
        while closer and (at := self._held.find(closer, self._searched)) >= 0:
            self._searched = at + len(closer)  # unless the call can be read, this closer is inside one of its strings
            if self._take_calls(self._held[:at]):
                self._held, self._trim = self._held[self._searched :], True
                return self._content
        if self._last:
            if closer or not self._take_calls(self._held):
                self._parts.content += self._held
            self._held = ""
        return None

    def _take_calls(self, text: str) -> bool:
        assert self._toolbox
        toolbox = self._toolbox
        try:
            read = toolbox.format.read(text.lstrip(), toolbox.tools)
            calls = [(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)) for name, arguments in read]
        except (ValueError, RecursionError):
            return False
        if not all(name in toolbox.tools for name, _ in calls):
            return False
        calls = calls if toolbox.several else calls[: 1 - self.num_calls]
        self._parts.calls += calls
        self.num_calls += len(calls)
        return True

    def _take_before(self, markers: Sequence[str]) -> tuple[str, bool]:
        """Takes the text that surely comes before any marker and the white space in front of it."""
        held = self._held
        found = [at for marker in markers if (at := held.find(marker)) >= 0]
        if self._last and not found:
            self._held = ""
            return held, False
        tail = range(max(len(held) - max(map(len, markers)), 0), len(held))
        open_ends = (at for at in tail for marker in markers if marker.startswith(held[at:]))
        text = held[: min(found) if found else next(open_ends, len(held))].rstrip()
        self._held = held[len(text) :]
        return text, bool(found)
