"""Tries each new grammar in a child process first, so that one which is slow or crashes llguidance costs only that.

The child reads a grammar from each line, as a JSON string, and answers with llguidance's complaint or an empty string.
"""

import asyncio
import hashlib
import json
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SECONDS = 0.5  # It is processor time, so that a busy machine refuses no more than an idle one.
MAX_PATTERN_SECONDS = 0.005
_PATTERN_STEPS = 5
_MAX_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # The server's threads have more.
_REMEMBERED = 1024
TOO_COSTLY = f"it takes more than the limit of {MAX_SECONDS} seconds, or too much memory, to compile; simplify it"


@dataclass(eq=False)
class _Waiting:
    source: str
    digest: bytes
    verdict: Future[str]


class GrammarTrial:
    """One grammar is tried at a time. Scopes take turns, and within a scope the shortest grammar goes first."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._verdicts: dict[bytes, str] = {}
        self._waiting: dict[bytes, list[_Waiting]] = {}  # The scope whose turn is next comes first.
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1)

    async def complaint(self, source: str, scope: bytes) -> str:
        """It is empty if the grammar is fit to use. Cancelling the call withdraws a grammar that is still waiting."""
        # A verdict that is remembered comes sooner, which must not tell one scope of another's schemas.
        digest = hashlib.sha256(scope + source.encode()).digest()
        if (verdict := self._verdicts.get(digest)) is not None:
            return verdict
        waiting = _Waiting(source, digest, Future())
        with self._lock:
            self._waiting.setdefault(scope, []).append(waiting)
        self._thread.submit(self._try_next)
        try:
            return await asyncio.wrap_future(waiting.verdict)
        finally:
            waiting.source = ""  # One that was withdrawn then holds no memory, and is passed over first.

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._end_child()

    def _try_next(self) -> None:
        with self._lock:
            scope = next(iter(self._waiting))
            own = self._waiting.pop(scope)
            own.remove(waiting := min(own, key=lambda each: len(each.source)))
            if own:
                self._waiting[scope] = own
        if (source := waiting.source) and waiting.verdict.set_running_or_notify_cancel():
            try:
                if (verdict := self._verdicts.get(waiting.digest)) is None:
                    verdict = self._verdicts[waiting.digest] = self._ask(source)
                if len(self._verdicts) > _REMEMBERED:
                    del self._verdicts[next(iter(self._verdicts))]
                waiting.verdict.set_result(verdict)
            except Exception as error:
                waiting.verdict.set_exception(error)

    def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(OSError), child:
                child.kill()

    def _ask(self, source: str) -> str:
        if not self._child or self._child.poll() is not None:
            self._end_child()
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
        self._end_child()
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
    whole = re.sub(r"<\[\d+\]>", "<[256]>", source)  # Any special token will do.
    matcher = _started(vocabulary, whole)
    if matcher.is_error():
        return matcher.get_error()[:2000]
    for grammar in strings:
        matcher, seconds = _started(vocabulary, grammar), []
        for _ in range(_PATTERN_STEPS):  # A pattern can be slow at every token, and every stream would wait for each.
            allowed = [byte for byte, flag in enumerate(matcher.compute_logit_bias()[:256]) if flag]
            start = time.process_time()
            if allowed and not matcher.is_error():
                matcher.consume_token(allowed[len(allowed) // 4])
                matcher.compute_logit_bias()
            seconds.append(time.process_time() - start)
        if median(seconds) > MAX_PATTERN_SECONDS:
            return (
                f"a pattern takes more than the limit of {MAX_PATTERN_SECONDS} seconds for each character; simplify it"
            )
    return ""


def _started(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_logit_bias()
    return matcher


def _serve() -> None:
    vocabulary = LLTokenizer("byte")
    print(flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # The signal ends the process.
        verdict = _try(vocabulary, json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MAX_BYTES)):
        with suppress(ValueError, OSError):  # The limit is lower already.
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
