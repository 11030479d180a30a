"""Limits the digits of numbers, for which llguidance's JSON has no setting."""

import math
import re

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

MAX_DIGITS = 20  # A number has this many before its point, and as many after it.
MAX_EXPONENT_DIGITS = 3

_NUMBER = re.compile(rb"(\d+)(?:\.(\d*))?(?:[eE][+-]?(\d*))?")
_LAST_NUMBER = re.compile(rb"(?:\A|[\s:,=>\[\]])-?(" + _NUMBER.pattern + rb")\Z")
_NEAR_A_LIMIT = re.compile(rb"(?:\d{8}|\d[eE][+-]?\d*)\Z")
_AFTER_A_NUMBER = ",}])\n<"


def limit_digits(allowed: NDArray[np.bool_], text: bytes, matcher: LLMatcher, vocabulary: LLTokenizer) -> None:
    """Clears the flags of the tokens that would make the number at the end of `text` too long.

    The schema comes first: a number that does not fit it yet goes on, with a digit that makes it fit if there is one.
    """
    if not _NEAR_A_LIMIT.search(text[-8:]) or not (number := _LAST_NUMBER.search(text)):
        return
    if any(allowed[vocabulary.greedy_tokenize(each)].any() for each in 'x"'):
        return  # The digits are in a string, or in reasoning.
    tokens = np.flatnonzero(allowed).tolist()
    excess = [token for token in tokens if _is_excess(number[1], vocabulary.decode_bytes([token]))]
    if len(excess) == len(tokens):
        ends = [
            *vocabulary.eos_tokens,
            *(token for end in _AFTER_A_NUMBER for token in vocabulary.greedy_tokenize(end)),
        ]
        excess = [token for token in tokens if all(matcher.validate_tokens([token, end]) < 2 for end in ends)]
    if len(excess) < len(tokens):
        allowed[excess] = False


def _is_excess(written: bytes, piece: bytes) -> bool:
    if not (number := _NUMBER.match(written + piece)) or number[0] == written:
        return False
    whole, fraction, exponent = number.groups(b"")
    if max(len(whole), len(fraction)) > MAX_DIGITS or len(exponent) > MAX_EXPONENT_DIGITS:
        return True
    return bool(exponent) and math.isinf(float(number[0]))
