"""The prompts that a replica has been sent: the front end's estimate of what its prefix cache holds."""

from bisect import bisect_left, insort
from typing import NamedTuple

from tokenleap.prefix_cache.keys import KEY_BYTES, common_keys

MAX_TOKENS = 1 << 20  # That takes 8 MB for each replica.
MAX_PROMPTS = 4096
_HEADER_TOKENS = 8  # A thinking template writes an answer's header differently once the turn is over.
_MIN_BEFORE_HEADER = 64


class Routed(NamedTuple):
    """A prompt as the router sees it: by the keys of the prefix cache, so that it tells no more than a hit would."""

    keys: bytes = b""
    opening: int | None = None  # A chat that is shared at boundaries goes on from any text that matches beyond this.


class Overlap(NamedTuple):
    length: int  # tokens
    continues: bool  # It is a later turn of an earlier prompt, or repeats one, and does not just start alike.


class PromptIndex:
    """It holds packed keys. In sorted order, the one that shares the most with a new one is its neighbour."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._by_age: dict[bytes, None] = {}  # The least recently sent comes first.
        self._num_bytes = 0

    def match(self, prompt: Routed) -> Overlap:
        at = bisect_left(self._sorted, prompt.keys)
        return max(
            (_match(other, prompt) for other in self._sorted[max(at - 1, 0) : at + 1]), default=Overlap(0, False)
        )

    def add(self, prompt: bytes) -> None:
        """It replaces the turn before it."""
        at = bisect_left(self._sorted, prompt)
        for other in self._sorted[max(at - 1, 0) : at + 1]:
            if prompt.startswith(other):
                self._remove(other)
        insort(self._sorted, prompt)
        self._by_age[prompt] = None
        self._num_bytes += len(prompt)
        while len(self._sorted) > 1 and (self._num_bytes > MAX_TOKENS * KEY_BYTES or len(self._sorted) > MAX_PROMPTS):
            self._remove(next(iter(self._by_age)))

    def _remove(self, prompt: bytes) -> None:
        del self._sorted[bisect_left(self._sorted, prompt)], self._by_age[prompt]
        self._num_bytes -= len(prompt)


def _match(earlier: bytes, prompt: Routed) -> Overlap:
    shorter, length = min(len(earlier), len(prompt.keys)) // KEY_BYTES, common_keys(earlier, prompt.keys)
    if prompt.opening is not None:
        return Overlap(length, length > prompt.opening)
    return Overlap(length, length == shorter or length >= max(shorter - _HEADER_TOKENS, _MIN_BEFORE_HEADER))
