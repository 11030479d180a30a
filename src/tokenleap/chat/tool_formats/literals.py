"""Reads values that a model wrote as Python, as JSON, or as a mix of the two."""

import json
import re
from typing import Any

STRING = r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'"""
_WORDS = {"True": True, "False": False, "None": None}
_ESCAPE = re.compile(r'\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|"', re.DOTALL)


class LiteralReader:
    """Moves through a text. Its methods skip white space first, and raise ValueError at what they cannot read."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    @property
    def rest(self) -> str:
        return self.text[self.at :]

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if not (found := self.take(pattern)):
            raise ValueError("not a literal")
        return found

    def value(self) -> Any:
        token = self.expect(rf"{STRING}|[\[{{]|[\w.+\-]+")[0].lstrip()
        if token == "[":
            items = []
            while not self.take(r"\]"):
                items.append(self.value())
                self.expect(r",|(?=\])")
            return items
        if token == "{":
            members = {}
            while not self.take(r"\}"):
                key = self.key()
                self.expect(":")
                members[key] = self.value()
                self.expect(r",|(?=\})")
            return members
        if token[0] in "'\"":
            return unescaped(token[1:-1])
        return _WORDS[token] if token in _WORDS else json.loads(token)

    def key(self) -> str:
        return unescaped(self.expect(STRING)[0].lstrip()[1:-1])


def read_literal(text: str, start: int) -> tuple[Any, int]:
    """Returns the value at `start`, and where it ends."""
    reader = LiteralReader(text, start)
    return reader.value(), reader.at


def unescaped(between_quotes: str) -> str:
    return str(json.loads(f'"{_ESCAPE.sub(_json_escape, between_quotes)}"', strict=False))


def _json_escape(escape: re.Match[str]) -> str:
    """As in Python, a backslash that starts no escape is itself."""
    code = escape[1] or '"'
    if len(code) > 1:
        return json.dumps(chr(min(int(code[1:], 16), 0x10FFFF)))[1:-1]
    if code == "'":
        return code
    return f"\\{code}" if code in '"\\/bfnrt' else f"\\\\{code}"
