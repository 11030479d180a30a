"""How tokens are picked. The noise is keyed by position, so no drafter or schedule can change a sample."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from tokenleap.backends.interface import Floats, SamplingFilter, SamplingRule
from tokenleap.checkpoints.config import Config
from tokenleap.checks import check_int, check_number
from tokenleap.errors import OptionError
from tokenleap.reporting import log

REPEAT_WINDOW = 64
_MASK = (1 << 64) - 1


@dataclass(frozen=True)
class Sampling:
    """Penalties apply first, then temperature, `top_k`, `top_p` and `min_p`. Temperature 0 is greedy."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_int("top_k", self.top_k, 0, 2**31 - 1)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repeat_penalty", self.repeat_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        if self.seed is not None:
            check_int("seed", self.seed, -(2**63), _MASK)


def published_sampling(settings: Config) -> Sampling:
    """The defaults, overlaid with what a model's makers recommend."""
    sampling = Sampling()
    values: dict[str, Any] = settings.values | {"repeat_penalty": settings.get("repetition_penalty"), "seed": None}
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
    """One request's rule for every position, drafted or not."""

    def __init__(
        self, sampling: Sampling, num_prompt_tokens: int, answer: int = 0, bias: Mapping[int, float] | None = None
    ) -> None:
        self.sampling = s = sampling
        self.answer, self.bias = answer, bias
        self.seed = secrets.randbelow(2**31) if s.seed is None else int(s.seed)
        self.greedy = s.temperature < 1e-6
        self._filter = SamplingFilter(
            0.0 if self.greedy else float(s.temperature), int(s.top_k), float(s.top_p), float(s.min_p)
        )
        self._stream = _scramble(_scramble(self.seed & _MASK) ^ answer)
        self._adjusted = bool(s.repeat_penalty != 1 or s.presence_penalty or s.frequency_penalty or bias)
        self._biased = np.array(list(bias or {}), np.intp)
        self._biases = np.array(list((bias or {}).values()), np.float32)
        self._counts: Counter[int] = Counter()  # The penalties count the output's tokens here.
        self._counted = num_prompt_tokens

    def sampling_rule(self, text: Sequence[int], drafted: Sequence[int]) -> SamplingRule:
        """For the token that follows the request's `text` and then `drafted`."""
        key = 0 if self.greedy else _scramble(self._stream ^ (len(text) + len(drafted)))
        return SamplingRule(self._filter, key, partial(self._adjust, text, drafted) if self._adjusted else None)

    def _adjust(self, text: Sequence[int], drafted: Sequence[int], logits: Floats) -> None:
        s = self.sampling
        if s.repeat_penalty != 1:
            recent = [token for token in {*[*text[-REPEAT_WINDOW:], *drafted][-REPEAT_WINDOW:]} if token < len(logits)]
            scores = logits[recent]
            logits[recent] = np.where(scores > 0, scores / s.repeat_penalty, scores * s.repeat_penalty)
        if s.presence_penalty or s.frequency_penalty:
            self._counts.update(text[self._counted :])
            self._counted = len(text)
            counts = self._counts.copy()
            counts.update(drafted)
            tokens, times = (np.fromiter(column, np.intp, len(counts)) for column in (counts, counts.values()))
            known = tokens < len(logits)  # A draft may have fewer rows.
            logits[tokens[known]] -= s.presence_penalty + s.frequency_penalty * times[known]
        known = self._biased < len(logits)
        logits[self._biased[known]] += self._biases[known]


def _scramble(word: int) -> int:
    """One step of SplitMix64."""
    word = (word + 0x9E3779B97F4A7C15) & _MASK
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _MASK
    return word ^ word >> 31
