"""The native sampler's rule on a device, for a draft that picks tokens in the middle of a pass."""

import torch
from torch import Tensor

from tokenleap.backends.interface import SHORTLIST


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


def _shifted(words: Tensor, bits: int) -> Tensor:
    """A logical shift to the right; torch's own keeps the sign."""
    return words >> bits & (1 << 64 - bits) - 1


def gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    """The noise of csrc/rank.cpp, to float32's precision."""
    z = keys + (tokens + 1) * _signed(0x9E3779B97F4A7C15)
    z = (z ^ _shifted(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ _shifted(z, 27)) * _signed(0x94D049BB133111EB)
    z = z ^ _shifted(z, 31)
    # Large values come from uniforms near 1, so it is the distance from 1 that must be precise.
    distance = (_shifted(~z, 12).float() + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-distance.clamp(max=1 - 2.0**-24)))


def choose(logits: Tensor, rules: Tensor) -> Tensor:
    """`rules` has a row of `SamplingRule.as_ints()` for each row of logits."""
    floats = rules.int().view(torch.float32)
    temperature, top_k, top_p, min_p = floats[:, 0:1], rules[:, 1:2], floats[:, 2:3], floats[:, 3:4]
    keys = rules[:, 4:5] & 0xFFFFFFFF | rules[:, 5:6] << 32
    values, tokens = logits.topk(min(SHORTLIST, logits.shape[1]))
    scores = (values - values[:, :1]) / temperature.clamp(min=1e-6)
    weights = scores.exp() * ((torch.arange(values.shape[1], device=values.device) < top_k) | (top_k == 0))
    kept = (weights > 0) & (weights >= min_p) & (weights.cumsum(1) - weights < top_p * weights.sum(1, keepdim=True))
    noisy = torch.where(kept, scores + gumbel(keys, tokens) * (temperature > 0), -torch.inf)
    return tokens.gather(1, noisy.argmax(1, keepdim=True))[:, 0]
