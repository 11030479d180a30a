"""Tries each new grammar in a child process first, so that one which is slow or crashes llguidance costs only that.

The child reads a grammar from each line, as a JSON string, and answers with llguidance's complaint or an empty string.
"""

import hashlib
import json
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SECONDS = 0.5  # of processor time, so that a busy machine refuses no more than an idle one
_MAX_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # less than the server's threads have
_REMEMBERED = 1024
TOO_COSTLY = f"it takes more than the limit of {MAX_SECONDS} seconds, or too much memory, to compile; simplify it"


class GrammarTrial:
    """Use `complaint` from one thread at a time."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._verdicts: dict[bytes, str] = {}

    def known(self, source: str) -> str | None:
        return self._verdicts.get(hashlib.sha256(source.encode()).digest())

    def complaint(self, source: str) -> str:
        """Empty if the grammar is fit to use."""
        if (verdict := self.known(source)) is None:
            verdict = self._verdicts[hashlib.sha256(source.encode()).digest()] = self._ask(source)
            if len(self._verdicts) > _REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]
        return verdict

    def close(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(OSError), child:
                child.kill()

    def _ask(self, source: str) -> str:
        if not self._child or self._child.poll() is not None:
            self.close()
            # As a script, it imports nothing else of the package. It ends when its input does.
            self._child = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            if not self._child.stdout or not self._child.stdout.readline():
                raise RuntimeError("the process that tries grammars did not start")
        assert self._child.stdin and self._child.stdout
        with suppress(OSError):
            self._child.stdin.write(json.dumps(source).encode() + b"\n")
            self._child.stdin.flush()
        if line := self._child.stdout.readline():
            return str(json.loads(line))
        self.close()
        return TOO_COSTLY


def _patterns(value: Any) -> Iterator[dict[str, Any]]:
    """The schemas of strings that have a pattern. Its cost shows only once an answer reaches it."""
    if isinstance(value, dict):
        if isinstance(value.get("pattern"), str):
            yield {key: value[key] for key in ("pattern", "format", "minLength", "maxLength") if key in value}
        if isinstance(value.get("patternProperties"), dict):
            yield from ({"pattern": pattern} for pattern in value["patternProperties"])
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _patterns(child)


def _try(vocabulary: LLTokenizer, source: str) -> str:
    schemas = [json.loads(text) for text in re.findall(r"^r\d+: %json (.*)$", source, re.MULTILINE)]
    strings = {f"start: %json {json.dumps(each | {'type': 'string'})}" for each in _patterns(schemas)}
    whole = re.sub(r"<\[\d+\]>", "<[256]>", source)  # any special token will do
    for grammar in (whole, *strings):
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_logit_bias()
        if grammar is whole and matcher.is_error():
            return matcher.get_error()[:2000]
    return ""


def _serve() -> None:
    vocabulary = LLTokenizer("byte")
    print(flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # the signal ends the process
        verdict = _try(vocabulary, json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MAX_BYTES)):
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
