"""Penalties for repeating. Each depends on the text and the drafted tokens alone, and not on how often it is asked."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.cpu import _native
from tokenleap.backends.interface import Floats

# penalty(text, drafted, logits) changes the logits of the token that follows the text and then the drafted tokens.
Penalty: TypeAlias = Callable[[Sequence[int], Sequence[int], Floats], None]
_MAX_PENALTY = 1e30  # A token that a grammar forces must keep a finite logit.


class Window:
    """The last `size` tokens of a text that only grows, or all of them if `size` is -1."""

    def __init__(self, size: int) -> None:
        self._size, self._text = int(size), array("i")

    def tokens(self, text: Sequence[int], drafted: Sequence[int]) -> NDArray[np.int32]:
        self._text.extend(text[len(self._text) :])
        start = 0 if self._size < 0 else max(len(text) + len(drafted) - self._size, 0)
        return np.array(self._text[start:] + array("i", drafted[max(start - len(text), 0) :]), np.int32)


class RepeatPenalty:
    """Divides the logit of each token in the window by `factor`, or multiplies it if it is negative."""

    def __init__(self, factor: float, last_n: int) -> None:
        self._factor, self._window = factor, Window(last_n)

    def __call__(self, text: Sequence[int], drafted: Sequence[int], logits: Floats) -> None:
        tokens = self._window.tokens(text, drafted)
        tokens = tokens[tokens < len(logits)]  # A draft may have fewer rows.
        scores = logits[tokens]
        logits[tokens] = np.where(scores > 0, scores / self._factor, scores * self._factor)


class CountPenalty:
    """Subtracts `presence` from a token that has occurred, and `frequency` for each time that it has.

    It counts in the answer, as OpenAI does, or with `last_n` in that window, as llama.cpp does.
    """

    def __init__(self, presence: float, frequency: float, last_n: int | None, num_prompt_tokens: int) -> None:
        self._presence, self._frequency = presence, frequency
        self._window = None if last_n is None else Window(last_n)
        self._in_answer: Counter[int] = Counter()
        self._counted = num_prompt_tokens

    def __call__(self, text: Sequence[int], drafted: Sequence[int], logits: Floats) -> None:
        tokens: NDArray[np.integer]
        if self._window:
            tokens, times = np.unique(self._window.tokens(text, drafted), return_counts=True)
        else:
            self._in_answer.update(text[self._counted :])
            self._counted = len(text)
            counts = self._in_answer.copy()
            counts.update(drafted)
            tokens, times = (np.fromiter(column, np.intp, len(counts)) for column in (counts, counts.values()))
        known = tokens < len(logits)
        logits[tokens[known]] -= self._presence + self._frequency * times[known]


class Breakers:
    """Finds the strings at which DRY starts counting a repeat anew. It looks in the bytes, however tokens cut them."""

    def __init__(self, breakers: Sequence[str], piece: Callable[[int], bytes]) -> None:
        self._breakers, self._piece = [each.encode() for each in breakers], cache(piece)
        self._longest = max(map(len, self._breakers), default=1)
        self._num_read = 0
        self._broken_at = 0  # This is the text's length up to the last token in which a breaker ends.
        self._tail = b""  # A breaker may have begun in these last bytes.

    def is_in(self, token: int) -> bool:
        piece = self._piece(token)
        return any(breaker in piece for breaker in self._breakers)

    def tokens_since(self, text: Sequence[int], drafted: Sequence[int]) -> int:
        """How many tokens follow the last breaker."""
        self._broken_at, self._tail = self._after(text[self._num_read :])
        self._num_read = len(text)
        return len(text) + len(drafted) - self._after(drafted)[0]

    def _after(self, tokens: Sequence[int]) -> tuple[int, bytes]:
        pieces = [self._tail, *map(self._piece, tokens)]
        spelt = b"".join(pieces)
        ends = (at + len(breaker) for breaker in self._breakers if (at := spelt.rfind(breaker)) >= 0)
        count = bisect_left(list(accumulate(map(len, pieces))), max(ends, default=0))
        return self._num_read + count if count else self._broken_at, spelt[-self._longest :]


class DryPenalty:
    """DRY: a token that would extend a repeat of n >= `allowed` tokens loses multiplier * base ** (n - allowed)."""

    def __init__(self, multiplier: float, base: float, allowed: int, last_n: int, breakers: Breakers) -> None:
        self._multiplier, self._base, self._allowed = float(multiplier), float(base), allowed
        self._window, self._breakers = Window(last_n), breakers
        self._is_breaker = cache(breakers.is_in)

    def __call__(self, text: Sequence[int], drafted: Sequence[int], logits: Floats) -> None:
        window = self._window.tokens(text, drafted)
        lengths = np.empty_like(window)
        _native.repeat_lengths(window, lengths)
        lengths = np.minimum(lengths[:-1], self._breakers.tokens_since(text, drafted))
        followers = window[1:]
        penalised = (lengths >= self._allowed) & (followers < len(logits))
        if not penalised.any():
            return
        tokens, places = np.unique(followers[penalised], return_inverse=True)
        exponents = np.zeros(len(tokens), np.int32)
        np.maximum.at(exponents, places, lengths[penalised] - self._allowed)
        # Products round alike on every machine, and the C library's powers do not.
        factors = np.full(exponents.max() + 1, self._base)
        factors[0] = self._multiplier
        with np.errstate(over="ignore"):
            penalties = np.minimum(factors.cumprod()[exponents], _MAX_PENALTY)
        logits[tokens] -= np.where([*map(self._is_breaker, tokens.tolist())], 0, penalties)
