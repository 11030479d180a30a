"""Lengths of time, as ollama's `keep_alive` takes them."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_PART = re.compile(f"({_NUMBER})({'|'.join(_UNITS)})")
_WHOLE = re.compile(f"[-+]?(?:({_NUMBER})|(?:{_PART.pattern})+)")
_MAX_LENGTH = 64
_FOR_EVER = 1e9  # seconds


def seconds_in(given: object) -> float:
    """Reads a number of seconds, or a duration such as `1h30m`. A negative one has no end."""
    if isinstance(given, str) and len(given) <= _MAX_LENGTH and (whole := _WHOLE.fullmatch(text := given.strip())):
        parts = [(whole[1], "s")] if whole[1] else _PART.findall(text)
        given = sum(float(number) * _UNITS[unit] for number, unit in parts) * (-1 if text.startswith("-") else 1)
    if isinstance(given, bool) or not isinstance(given, int | float):
        raise ValueError("must be a number of seconds, or a duration such as 5m or 1h30m")
    return float(given) if 0 <= given < _FOR_EVER else math.inf
