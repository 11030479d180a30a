"""How tokens are picked. The noise is keyed by position, so no drafter or schedule can change a sample."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from tokenleap.backends.cpu import _native
from tokenleap.backends.interface import Floats, SamplingFilter, SamplingRule
from tokenleap.checkpoints.config import Config
from tokenleap.checks import check_int, check_number, shown
from tokenleap.engine.penalties import Breakers, CountPenalty, DryPenalty, Penalty, RepeatPenalty
from tokenleap.errors import OptionError
from tokenleap.reporting import log

REPEAT_WINDOW = 64
MAX_BREAKERS, MAX_BREAKER_LENGTH = 256, 64
_LARGEST = 2**31 - 1
_MASK = (1 << 64) - 1


@dataclass(frozen=True)
class Sampling:
    """Penalties apply first, then temperature, `top_k`, `top_p` and `min_p`. Temperature 0 is greedy.

    With `top_n_sigma`, `typical_p` or XTC, the order after the penalties is llama.cpp's: `top_n_sigma`, `top_k`,
    `typical_p`, `top_p`, `min_p`, XTC, and temperature last. docs/python.md describes each field.
    """

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    repeat_last_n: int | None = None
    top_n_sigma: float = 0.0
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_int("top_k", self.top_k, 0, _LARGEST)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repeat_penalty", self.repeat_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        if self.seed is not None:
            check_int("seed", self.seed, -(2**63), _MASK)
        if self.repeat_last_n is not None:
            check_int("repeat_last_n", self.repeat_last_n, -1, _LARGEST)
        check_number("top_n_sigma", self.top_n_sigma, -1, 100)
        check_number("typical_p", self.typical_p, 0, 1)
        check_number("xtc_probability", self.xtc_probability, 0, 1)
        check_number("xtc_threshold", self.xtc_threshold, 0, 1)
        check_number("dry_multiplier", self.dry_multiplier, 0, 100)
        check_number("dry_base", self.dry_base, 1, 100)
        check_int("dry_allowed_length", self.dry_allowed_length, 0, _LARGEST)
        check_int("dry_penalty_last_n", self.dry_penalty_last_n, -1, _LARGEST)
        object.__setattr__(self, "dry_sequence_breakers", _checked_breakers(self.dry_sequence_breakers))


def _checked_breakers(given: object) -> tuple[str, ...]:
    def is_breaker(text: object) -> bool:
        is_short_text = isinstance(text, str) and 0 < len(text) <= MAX_BREAKER_LENGTH
        return is_short_text and not any("\ud800" <= character <= "\udfff" for character in str(text))

    if isinstance(given, list | tuple) and len(given) <= MAX_BREAKERS and all(map(is_breaker, given)):
        return tuple(given)
    raise OptionError(
        f"dry_sequence_breakers must be a list of at most {MAX_BREAKERS} strings, each of 1 to {MAX_BREAKER_LENGTH} "
        f"characters, not {shown(given)}"
    )


def published_sampling(settings: Config) -> Sampling:
    """The defaults, overlaid with what a model's makers recommend."""
    sampling = Sampling()
    values: dict[str, Any] = settings.values | {"repeat_penalty": settings.get("repetition_penalty"), "seed": None}
    values.setdefault("repeat_last_n", settings.get("penalty_last_n"))  # GGUF files have this name for it.
    if settings.get("do_sample") is False:
        values["temperature"] = 0.0
    for name in (field.name for field in fields(Sampling)):
        if values.get(name) is not None:
            try:
                sampling = replace(sampling, **{name: values[name]})
            except OptionError as error:
                log.warning("ignoring a sampling setting of %s: %s", settings.origin, error)
    return sampling


class Sampler:
    """One request's rule for every position, drafted or not. `piece` gives a token's bytes, for DRY's breakers."""

    def __init__(
        self,
        sampling: Sampling,
        num_prompt_tokens: int,
        answer: int = 0,
        bias: Mapping[int, float] | None = None,
        piece: Callable[[int], bytes] = lambda token: b"",
    ) -> None:
        self.sampling = s = sampling
        self.answer, self.bias = answer, bias
        self.seed = secrets.randbelow(2**31) if s.seed is None else int(s.seed)
        self.greedy = s.temperature < 1e-6
        self._xtc_probability = float(s.xtc_probability) if s.xtc_threshold <= 0.5 else 0
        # Neither top-n-sigma nor the usual filters can drop the likeliest token, so greedy decoding skips them.
        self._narrows = s.typical_p < 1 or self._xtc_probability > 0 or (s.top_n_sigma > 0 and not self.greedy)
        top_p, min_p = (1.0, 0.0) if self._narrows else (float(s.top_p), float(s.min_p))
        self._filter = SamplingFilter(0.0 if self.greedy else float(s.temperature), int(s.top_k), top_p, min_p)
        self._stream = _scramble(_scramble(self.seed & _MASK) ^ answer)
        self._penalties = _penalties(s, num_prompt_tokens, piece)
        self._biased = np.array(list(bias or {}), np.intp)
        self._biases = np.array(list((bias or {}).values()), np.float32)

    def sampling_rule(
        self, text: Sequence[int], drafted: Sequence[int], mask: Callable[[Floats], None] | None = None
    ) -> SamplingRule:
        """For the token that follows the request's `text` and then `drafted`. `mask` rules out tokens in place."""
        key = 0 if self.greedy else self._key(len(text) + len(drafted))
        adjusted = self._penalties or self.bias or mask or self._narrows
        return SamplingRule(self._filter, key, partial(self._adjust, text, drafted, mask) if adjusted else None)

    def _key(self, position: int) -> int:
        return _scramble(self._stream ^ position)

    def _adjust(
        self, text: Sequence[int], drafted: Sequence[int], mask: Callable[[Floats], None] | None, logits: Floats
    ) -> None:
        for penalty in self._penalties:
            penalty(text, drafted, logits)
        if self.bias:
            known = self._biased < len(logits)  # A draft may have fewer rows.
            logits[self._biased[known]] += self._biases[known]
        if mask:  # It comes before the filters, which might otherwise keep only tokens that it rules out.
            mask(logits)
        if self._narrows:
            s = self.sampling
            # XTC's coin is keyed by position too. Its word is none of those that make the tokens' noise.
            excludes = _scramble(~self._key(len(text) + len(drafted)) & _MASK) < self._xtc_probability * 2**64
            threshold = s.xtc_threshold if excludes else 1
            _native.narrow(logits, int(s.top_k), *map(float, (s.top_n_sigma, s.typical_p, s.top_p, s.min_p, threshold)))


def _penalties(s: Sampling, num_prompt_tokens: int, piece: Callable[[int], bytes]) -> list[Penalty]:
    penalties: list[Penalty] = []
    if s.repeat_penalty != 1 and s.repeat_last_n != 0:
        penalties.append(RepeatPenalty(s.repeat_penalty, s.repeat_last_n or REPEAT_WINDOW))
    if (s.presence_penalty or s.frequency_penalty) and s.repeat_last_n != 0:
        penalties.append(CountPenalty(s.presence_penalty, s.frequency_penalty, s.repeat_last_n, num_prompt_tokens))
    if s.dry_multiplier and s.dry_penalty_last_n:
        breakers = Breakers(s.dry_sequence_breakers, piece)
        penalties.append(DryPenalty(s.dry_multiplier, s.dry_base, s.dry_allowed_length, s.dry_penalty_last_n, breakers))
    return penalties


def _scramble(word: int) -> int:
    """One step of SplitMix64."""
    word = (word + 0x9E3779B97F4A7C15) & _MASK
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _MASK
    return word ^ word >> 31
