"""Rotary position frequencies, plain or stretched for a longer context."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.interface import Ops, Tensor
from tokenleap.checkpoints.config import Config
from tokenleap.models.parameters import Parameters

_Frequencies = NDArray[np.float64]


def rope_config(config: Config) -> Config:
    """Gathers the rotary keys, which older configs spread over the top level and `rope_scaling`."""
    keys = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
    values = {key: config.get(key) for key in keys}
    values |= config.section("rope_scaling").values | config.section("rope_parameters").values
    return Config(values, config.origin)


class Rope:
    def __init__(self, params: Parameters, rope: Config, head_dim: int) -> None:
        for key, value in rope.values.items():
            if isinstance(value, dict):
                rope.refuse(key, "this architecture has one set of rope_parameters for all its layers")
        kind = rope.text("rope_type" if "rope_type" in rope else "type", "default", among=_SCALINGS)
        share = 1.0 if kind == "proportional" else rope.number("partial_rotary_factor", 1.0)
        dims = int(head_dim * share) // 2 * 2
        if not 0 < dims <= head_dim:
            rope.refuse("partial_rotary_factor", f"a head has {head_dim} dimensions")
        plain = rope.number("rope_theta", 10000.0) ** -(np.arange(0, dims, 2) / dims)
        frequencies, self._gain = _SCALINGS[kind](plain, rope)
        if "rope_freqs.weight" in params:  # GGUF stores some scalings as a divisor for each frequency
            frequencies = frequencies / params.floats("rope_freqs.weight", dims // 2)
        self._frequencies = params.weights.vector(frequencies.astype(np.float32))

    def __call__(self, ops: Ops, positions: Tensor) -> Tensor:
        return ops.rope_cos_sin(positions, self._frequencies, self._gain)


def _blend(plain: _Frequencies, factor: float, kept: _Frequencies) -> _Frequencies:
    """Each frequency between itself (kept = 1) and itself slowed by `factor` (kept = 0)."""
    kept = np.clip(kept, 0, 1)
    return plain * (kept + (1 - kept) / factor)


def _llama3(plain: _Frequencies, rope: Config) -> tuple[_Frequencies, float]:
    turns = plain * rope.count("original_max_position_embeddings") / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return _blend(plain, rope.number("factor"), (turns - low) / max(high - low, 1e-9)), 1.0


def _yarn(plain: _Frequencies, rope: Config) -> tuple[_Frequencies, float]:
    longest = rope.count("max_position_embeddings", 1)
    trained = rope.count("original_max_position_embeddings", longest)
    factor = rope.number("factor", longest / trained)

    def pair_that_turns(times: float) -> float:
        base = max(rope.number("rope_theta", 10000.0), 1.001)
        return len(plain) * math.log(trained / (2 * math.pi * times)) / math.log(base)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    gain = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    kept = 1 - (np.arange(len(plain), dtype=np.float64) - first) / max(last - first, 1e-3)
    return _blend(plain, factor, kept), rope.number("attention_factor", gain)


def _proportional(plain: _Frequencies, rope: Config) -> tuple[_Frequencies, float]:
    """Pairs span the whole head, and the slow ones stand still."""
    turning = np.arange(len(plain)) < int(len(plain) * rope.number("partial_rotary_factor", 1.0))
    return plain * turning / rope.number("factor", 1.0), 1.0


_SCALINGS: dict[str, Callable[[_Frequencies, Config], tuple[_Frequencies, float]]] = {
    "default": lambda plain, rope: (plain, 1.0),
    "linear": lambda plain, rope: (plain / rope.number("factor"), 1.0),
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
