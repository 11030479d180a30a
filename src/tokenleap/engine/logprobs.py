"""Log-probabilities: the target's own, before any penalty, bias, grammar or temperature."""

from typing import NamedTuple

import numpy as np

from tokenleap.backends.interface import Floats

MAX_TOP_LOGPROBS = 20


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]


def token_logprobs(logits: Floats, token: int, num_top_logprobs: int) -> TokenLogprobs:
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)  # JSON has no infinity.
    count = min(num_top_logprobs, len(logits))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    top_logprobs = sorted(((other, float(logprobs[other])) for other in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprobs(token, float(logprobs[token]), top_logprobs)
