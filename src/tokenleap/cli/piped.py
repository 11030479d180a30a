"""Joins what is piped in with the prompt on the command line."""

import select
import sys

from tokenleap.errors import PromptError
from tokenleap.files import decode_text
from tokenleap.reporting import log

_GRACE_SECONDS = 1.0


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_all(*, raw: bool) -> str:
    if sys.stdin is None:
        raise PromptError("standard input is closed; give the prompt as an argument")
    try:
        text = decode_text(sys.stdin.buffer.read())
    except ValueError as error:
        raise PromptError(f"standard input: {error}") from None
    return text if raw else text.strip()


def read_if_any(*, raw: bool) -> str:
    """A script may leave a pipe open that it never writes to, so only one that has begun is waited for."""
    if sys.stdin is None or is_terminal():
        return ""
    if select.select([sys.stdin], [], [], _GRACE_SECONDS)[0]:
        return read_all(raw=raw)
    log.info("nothing has come on standard input, so it is left out; to wait for it, put - before the prompt")
    return ""


def joined(piped: str, given: str, *, raw: bool) -> str:
    return ("" if raw else "\n\n").join(filter(None, [piped, given]))
