"""Learns what a pass costs on this machine, by row count and context length, from the passes being run."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

# Row counts with an estimate of their own. Costs have steps, so the small ones all do.
_KNOTS = np.array([*range(1, 17), 20, 24, 32, 48, 64, 128, 256, 1024], float)
_LOG_KNOTS = np.log(_KNOTS)
_TABLE_ROWS = 256

# Variances of the logarithm of a cost.
_NOISE = 0.08**2  # of one timing
_DRIFT = 0.03**2  # per pass, shared by all row counts: the machine's load, the growing context
# How the shape can differ from a guess: a random walk along the row counts, and steps at single ones.
_SHAPE = 0.25**2 * np.minimum.outer(_LOG_KNOTS, _LOG_KNOTS) + 0.04**2 * np.eye(len(_KNOTS))
_AGEING = _DRIFT + _SHAPE / 1000
_MIN_DOUBT, _MAX_DOUBT = 0.08, 0.2  # standard deviations of a ratio of costs: always tolerated, and never
_EXPLORING_SHARE = 0.003  # of the time that may go to trying row counts which could be cheaper than they seem


class CostCurve:
    """A Kalman filter over the logarithm of the cost at each knot.

    One timing then teaches all row counts the machine's current speed and its neighbours their shape, and a count that
    has not been run for a while becomes uncertain enough to be tried again.
    """

    def __init__(self, one_row_seconds: float) -> None:
        # Until measured: the first few rows hide behind reading the weights, and then each costs the same.
        shape = (1 + (_KNOTS / 5.5) ** 3) ** (1 / 3)
        self._mean = np.log(shape / shape[0] * one_row_seconds)
        self._covariance = _SHAPE + 4.0
        self._surprise = 0.0
        self._suspects: set[int] = set()
        self._last_rows = 0
        self._allowance = 0.0  # seconds that such tries may still cost
        self._table: list[float] = []

    @classmethod
    def measured_before(cls, log_seconds: Sequence[float]) -> "CostCurve":
        """From an earlier run, whose shape should still hold, though the machine's load may not."""
        curve = cls(1.0)
        curve._mean, curve._covariance = np.array(log_seconds, float), _SHAPE / 8 + 0.5**2
        if curve._mean.shape != _KNOTS.shape or not (np.abs(curve._mean) < 30).all():
            raise ValueError("not a cost curve")
        return curve

    @property
    def log_seconds(self) -> list[float]:
        """By knot."""
        return [round(value, 4) for value in self._mean.tolist()]

    def branch(self) -> "CostCurve":
        """A copy to start from in other conditions."""
        curve = CostCurve(1.0)
        curve._mean, curve._covariance = self._mean.copy(), self._covariance + _SHAPE / 8 + 0.2**2
        return curve

    def observe(self, rows: int, seconds: float) -> None:
        weights = _interpolation(rows)
        optimism = max(math.exp(weights @ self._mean) - self.seconds(rows), 0)
        self._allowance = min(self._allowance + _EXPLORING_SHARE * seconds - optimism, seconds)
        error = math.log(max(seconds, 1e-9) / max(rows / _KNOTS[-1], 1)) - weights @ self._mean
        self._covariance += _AGEING
        limit = 2.5 * math.sqrt(weights @ self._covariance @ weights + _NOISE)
        surprise = math.copysign(1, error) if abs(error) > limit else 0.0
        # An outlier on the fast side is believed at once. One on the slow side is ignored unless it happens again.
        changed = surprise < 0 or (surprise > 0 and (self._surprise > 0 or rows in self._suspects))
        self._surprise, self._last_rows, self._table = surprise, rows, []
        if changed:
            # A slowdown raises all row counts alike. If only this one rose, it would never be run and corrected.
            self._covariance += min(error**2, 1) * (0.25 + 4 * _SHAPE * (surprise < 0))
        elif surprise:
            self._suspects.add(rows)
            return
        self._suspects.discard(rows)
        shared = self._covariance @ weights
        gain = shared / (weights @ shared + _NOISE)
        self._mean += gain * error
        self._covariance -= np.outer(gain, shared)

    def in_doubt(self, rows: int, gain: float) -> bool:
        """Whether the cost of `rows`, relative to the last pass, is too uncertain to believe in this gain over it."""
        difference = _interpolation(rows) - _interpolation(self._last_rows or rows)
        return bool(difference @ self._covariance @ difference > min(max(gain, _MIN_DOUBT), _MAX_DOUBT) ** 2)

    def seconds(self, rows: int) -> float:
        if rows > _TABLE_ROWS:
            return math.exp(_interpolation(rows) @ self._mean) * max(rows / float(_KNOTS[-1]), 1)
        return self.table[rows]

    @property
    def table(self) -> list[float]:
        """Seconds by row count, optimistic where they are uncertain, so that those get measured."""
        if not self._table:
            last = _interpolation(self._last_rows or 1)
            shared = self._covariance @ last
            spread = self._covariance.diagonal() + last @ shared - 2 * shared  # of the ratio to what was last run
            optimistic = self._mean - np.maximum(np.sqrt(np.abs(spread)) - 0.06, 0).clip(max=0.18) * (
                self._allowance >= 0
            )
            optimistic[0] = self._mean[0]  # `in_doubt` has this one measured
            # A row always costs something, or proposals with no chance would be verified too.
            rising = np.maximum.accumulate(optimistic - 0.02 * _LOG_KNOTS) + 0.02 * _LOG_KNOTS
            self._table = [0.0, *np.exp(_TABLE_WEIGHTS @ rising).tolist()]
        return self._table


@lru_cache(maxsize=512)
def _interpolation(rows: int) -> np.ndarray:
    weights = np.zeros(len(_KNOTS))
    above = min(max(bisect_left(_KNOTS, rows), 1), len(_KNOTS) - 1)
    share = min((math.log(rows) - _LOG_KNOTS[above - 1]) / (_LOG_KNOTS[above] - _LOG_KNOTS[above - 1]), 1)
    weights[above - 1 : above + 1] = 1 - share, share
    return weights


_TABLE_WEIGHTS = np.array([_interpolation(rows) for rows in range(1, _TABLE_ROWS + 1)])


class Costs:
    """One network's curves: one for each doubling of the context, since attention makes rows cost more as it grows."""

    def __init__(self) -> None:
        self._curves: dict[int, CostCurve] = {}

    def at(self, context: int, guess: float) -> CostCurve:
        """`guess` is the cost of one row, used only if nothing has been measured."""
        band = _band(context)
        if band in self._curves:
            return self._curves[band]
        if not self._curves:
            return CostCurve(guess)
        return self._curves[min(self._curves, key=lambda known: abs(known - band))].branch()

    def as_dict(self) -> dict[str, list[float]]:
        return {str(band): curve.log_seconds for band, curve in self._curves.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, list[float]]) -> "Costs":
        costs = cls()
        costs._curves = {int(band): CostCurve.measured_before(values) for band, values in stored.items()}
        return costs

    def observe(self, context: int, rows: int, seconds: float) -> None:
        self._curves[_band(context)] = curve = self.at(context, max(seconds, 1e-9))
        curve.observe(rows, seconds)


def _band(context: int) -> int:
    return (context // 512).bit_length()
