"""Learns how far to trust a drafter, from how its proposals fared."""

from bisect import bisect

_BANDS = (0.1, 0.25, 0.45, 0.65, 0.8, 0.9)
_FIRST_IMPRESSION = 0.7  # the hit rate of a drafter that has not been tried


class DecayedRate:
    """Hits out of a total, of which recent ones count most."""

    def __init__(self, memory: float) -> None:
        self._memory = memory
        self._hits = self._total = 0.0

    def add(self, hits: float, weight: float = 1.0) -> None:
        self.fade(self._memory ** min(weight, 1.0))
        self._hits += hits
        self._total += weight

    def fade(self, factor: float) -> None:
        self._hits *= factor
        self._total *= factor

    def rate(self, prior: float, prior_weight: float) -> float:
        return (self._hits + prior * prior_weight) / (self._total + prior_weight)


class Calibration:
    """Maps a drafter's confidence to a chance of acceptance. With no evidence, it takes the drafter at its word.

    Evidence is scarce, so there are two levels: one correction for all of the drafter's proposals, which follows the
    text quickly, and a slower one for each band of confidence.
    """

    def __init__(self) -> None:
        self._overall = DecayedRate(0.9)  # hits over promised hits
        self._bands = [DecayedRate(0.97) for _ in range(len(_BANDS) + 1)]
        self._first_choice = DecayedRate(0.93)
        self._first_choice.add(2 * _FIRST_IMPRESSION, 2)

    def chance(self, confidence: float) -> float:
        prior = min(self._overall.rate(1.0, 4.0), 1.5)
        ratio = self._bands[bisect(_BANDS, confidence)].rate(prior, 12.0 * confidence + 1.0)
        return min(confidence * ratio, 0.5 + confidence / 2, 0.995)

    @property
    def hit_rate(self) -> float:
        """The chance that the drafter's first choice is right."""
        return self._first_choice.rate(_FIRST_IMPRESSION, 0.05)

    def observe(self, offers: dict[int, float], token: int) -> None:
        """`offers` are the confidences, by token, for one position, at which the target then chose `token`."""
        self._first_choice.add(max(offers, key=offers.__getitem__) == token)
        self._overall.add(token in offers, sum(offers.values()))
        for offered, confidence in offers.items():
            self._bands[bisect(_BANDS, confidence)].add(offered == token, confidence)

    def doubt(self, *, hopefully: bool) -> None:
        """Lets the next evidence count for more, and `hopefully` also moves towards the first impression."""
        for tally in (self._overall, self._first_choice, *self._bands):
            tally.fade(0.5)
        if hopefully:
            self._first_choice.add(_FIRST_IMPRESSION)
