"""Log-probabilities: the target's own, before any penalty, bias, grammar or temperature."""

from typing import NamedTuple

import numpy as np

from tokenleap.backends.interface import Floats


class Score(NamedTuple):
    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


def score(logits: Floats, token: int, num_likeliest: int) -> Score:
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)  # JSON has no infinity
    count = min(num_likeliest, len(logits))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    likeliest = sorted(((other, float(logprobs[other])) for other in best), key=lambda pair: (-pair[1], pair[0]))
    return Score(token, float(logprobs[token]), likeliest)
