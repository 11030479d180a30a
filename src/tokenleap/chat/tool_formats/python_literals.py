"""Reads values that a model wrote as Python, as JSON, or as a mix of the two."""

import json
import re
from typing import Any

KEY = r"[\w$@.+\-]+"  # numbers fit it too
_WORDS = {"True": "true", "False": "false", "None": "null"}
_TOKEN = re.compile(
    r"""(?P<quote>["'])(?P<string>(?:\\.|(?!(?P=quote))[^\\])*+)(?P<closed>(?P=quote))?"""
    rf"|(?P<word>{KEY})\s*(?P<sign>[(=])?|(?P<comma>,(?=\s*[)\]}}]))|\)",
    re.DOTALL,
)
_ESCAPE = re.compile(r'\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)|"', re.DOTALL)


def loads(text: str, *, calls: bool = False) -> Any:
    """Raises ValueError. With `calls`, `f(a=1)` is read as `{"name": "f", "arguments": {"a": 1}}`."""

    def as_json(token: re.Match[str]) -> str:
        word, sign = token["word"], token["sign"]
        if token["closed"]:
            return f'"{_ESCAPE.sub(_json_escape, token["string"])}"'
        if token["comma"]:
            return ""
        if word and not sign:
            return f"{_WORDS.get(word, word)} "
        if token["quote"] or not calls:
            raise ValueError("not a literal")
        return "}}" if not word else f'"{word}":' if sign == "=" else f'{{"name":"{word}","arguments":{{'

    return json.loads(_TOKEN.sub(as_json, text), strict=False)


def _json_escape(escape: re.Match[str]) -> str:
    """As in Python, a backslash that starts no escape is itself."""
    code = escape[1] or '"'
    if len(code) == 3:
        return rf"\u00{code[1:]}"
    if code == "'":
        return code
    return f"\\{code}" if len(code) == 5 or code in '"\\/bfnrt' else f"\\\\{code}"
