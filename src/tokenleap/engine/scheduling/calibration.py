"""Turns a drafter's own confidence into a chance of acceptance, from how its proposals have fared."""

from bisect import bisect
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum, auto

_BAND_EDGES = (0.1, 0.25, 0.45, 0.65, 0.8, 0.9)
MAX_CHANCE = 0.995
_LUCK = 0.2  # The quick ratio strays this far from 1 by luck alone.
_REQUEST_WEIGHT = 0.25  # One finished request moves the engine's calibration this far towards its own.


class DecodingMode(Enum):
    """Sampling changes how often a proposal is accepted, so each mode has a calibration of its own."""

    GREEDY = auto()
    SAMPLED = auto()


@dataclass
class DecayedRate:
    """hits / total, where each new observation multiplies the weight of the earlier ones by `decay`."""

    decay: float
    hits: float = 0.0
    total: float = 0.0

    def add(self, hits: float, weight: float = 1.0) -> None:
        self.scale(self.decay ** min(weight, 1.0))
        self.hits += hits
        self.total += weight

    def scale(self, factor: float) -> None:
        self.hits *= factor
        self.total *= factor

    def rate(self, prior: float, prior_weight: float) -> float:
        return (self.hits + prior * prior_weight) / (self.total + prior_weight)


class Calibration:
    """chance = confidence * (accepted proposals / the sum of their confidences). With no evidence that ratio is 1.

    A request yields few observations, so the ratio has two levels. One is over all proposals and follows the text
    quickly. What luck cannot explain of it is the prior for a slower one in each band of confidence.
    """

    def __init__(self) -> None:
        self._overall = DecayedRate(0.9)
        self._bands = [DecayedRate(0.97) for _ in range(len(_BAND_EDGES) + 1)]

    def chances(self, confidences: Mapping[int, float]) -> dict[int, float]:
        overall, chances = self._overall, {}
        prior = (overall.hits + 4.0) / (overall.total + 4.0)
        prior = min(max(prior - _LUCK, 1.0), prior / (1 - _LUCK), 1.5)
        for token, confidence in confidences.items():
            band, weight = self._bands[bisect(_BAND_EDGES, confidence)], 30.0 * confidence + 3.0
            chance = confidence * (band.hits + prior * weight) / (band.total + weight)
            chances[token] = min(chance, 0.5 + confidence / 2, MAX_CHANCE)
        return chances

    def observe(self, proposals: Mapping[int, float], token: int) -> None:
        """`proposals` are the confidences, by token, for one position, at which the target then picked `token`."""
        self._overall.add(token in proposals, sum(proposals.values()))
        for proposed, confidence in proposals.items():
            self._bands[bisect(_BAND_EDGES, confidence)].add(proposed == token, confidence)

    def weaken(self) -> None:
        """Halves the weight of the evidence so far."""
        for rate in self._rates:
            rate.scale(0.5)

    def for_request(self) -> "Calibration":
        """A copy that a request's own evidence soon outweighs."""
        copy = deepcopy(self)
        copy.weaken()
        return copy

    def absorb(self, finished: "Calibration") -> None:
        for ours, theirs in zip(self._rates, finished._rates, strict=True):
            ours.hits += _REQUEST_WEIGHT * (theirs.hits - ours.hits)
            ours.total += _REQUEST_WEIGHT * (theirs.total - ours.total)

    @property
    def _rates(self) -> list[DecayedRate]:
        return [self._overall, *self._bands]
