"""The prompts that a replica has been sent: the front end's estimate of what its prefix cache holds."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_TOKENS = 1 << 20  # for each replica; 4 MB
MAX_PROMPTS = 4096
_TOKEN = np.dtype(np.int32)
_HEADER_TOKENS = 8  # of an answer, which a thinking template writes differently once the turn is over
_MIN_BEFORE_HEADER = 64


class Match(NamedTuple):
    length: int  # in tokens
    continues: bool  # whether it is a later turn of an earlier prompt, or repeats one, and not just starts alike


def packed(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, _TOKEN).tobytes()


class PromptIndex:
    """Prompts are `packed`. In sorted order, the one that shares the most with a new one is its neighbour."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._by_age: dict[bytes, None] = {}  # the least recently sent first
        self._num_bytes = 0

    def match(self, prompt: bytes) -> Match:
        at = bisect_left(self._sorted, prompt)
        return max((_match(other, prompt) for other in self._sorted[max(at - 1, 0) : at + 1]), default=Match(0, False))

    def add(self, prompt: bytes) -> None:
        """It replaces the turn before it."""
        at = bisect_left(self._sorted, prompt)
        for other in self._sorted[max(at - 1, 0) : at + 1]:
            if prompt.startswith(other):
                self._remove(other)
        insort(self._sorted, prompt)
        self._by_age[prompt] = None
        self._num_bytes += len(prompt)
        while len(self._sorted) > 1 and (
            self._num_bytes > MAX_TOKENS * _TOKEN.itemsize or len(self._sorted) > MAX_PROMPTS
        ):
            self._remove(next(iter(self._by_age)))

    def _remove(self, prompt: bytes) -> None:
        del self._sorted[bisect_left(self._sorted, prompt)], self._by_age[prompt]
        self._num_bytes -= len(prompt)


def _match(earlier: bytes, prompt: bytes) -> Match:
    shorter = min(len(earlier), len(prompt)) // _TOKEN.itemsize
    differs = np.frombuffer(earlier, _TOKEN, shorter) != np.frombuffer(prompt, _TOKEN, shorter)
    first = int(differs.argmax())
    length = first if differs[first] else shorter
    return Match(length, length == shorter or length >= max(shorter - _HEADER_TOKENS, _MIN_BEFORE_HEADER))
