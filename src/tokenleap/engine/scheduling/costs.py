"""Learns what a pass costs on this machine, by row count and context length, from the passes being run."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

from tokenleap.backends.cpu._native import CurveFilter

# These row counts have an estimate of their own. Costs have steps, so all the small counts do.
_KNOTS = [*range(1, 17), 20, 24, 32, 48, 64, 128, 256, 1024]
_TABLE_ROWS = 256
_PREFILL_ROWS = (64, 256, 1024)  # These are the usual sizes of a chunk of a prompt.
# The first guess is that a few rows hide behind reading the weights, and that each further row costs the same.
_GUESS = [math.log((5.5**3 + knot**3) / (5.5**3 + 1)) / 3 for knot in _KNOTS]

# Noise, drift and shape are variances of the logarithm of a cost.
_NOISE = 0.08**2  # One timing has this variance.
_DRIFT = 0.03**2  # Each pass adds this for all row counts alike, as the machine's load changes and the context grows.
# The shape may differ from a guess by a random walk along the row counts, and by steps at single ones.
_SHAPE = [0.25**2 * math.log(min(a, b)) + 0.04**2 * (a == b) for a in _KNOTS for b in _KNOTS]
_SHAPE_DRIFT = 0.001  # Each pass adds this share of `_SHAPE`.
# A ratio of costs is never in doubt if its standard deviation is below the first, and always if it is above the second.
_MIN_DOUBT, _MAX_DOUBT = 0.08, 0.2
_EXPLORING_SHARE = 0.003  # This share of the time may go to trying row counts that could be cheaper than they seem.
# The count above the last one is probed if it has not been timed in the first number of passes. If it seems to cost so
# much that the probes' share of the time would never cover it, it is probed after the second number.
_STALE_AFTER, _FORGOTTEN_AFTER = 16, 128
_PROBING_SHARE = 0.008  # A probe's row may be accepted, so it loses less than this.
_PROBE_DOUBT = 0.1  # A probe adds this share of `_SHAPE`, so that one timing can outweigh several old ones.
_SLOWDOWN_DECAY = 0.98
_MIN_SLOPE = 0.02  # A row must always cost something, or proposals with no chance would be verified too.
_MAX_WARM_UPS = 32  # If more passes in a row have to warm up, as when shapes never come back, that is their cost.


class CostCurve:
    """A Kalman filter over the logarithm of the cost at each knot.

    One timing then teaches all row counts the machine's current speed and its neighbours their shape, and a count that
    has not been run for a while becomes uncertain enough to be tried again.
    """

    def __init__(self, one_row_seconds: float) -> None:
        self._surprise = 0.0
        self._slowdown = 0.0  # Recent slowdowns have raised the logarithms of all costs by this much.
        self._suspects: set[int] = set()
        self._last_rows = 0
        self._allowance = 0.0  # Such tries may still cost this many seconds.
        self._num_passes = 0
        self._last_timed: dict[int, int] = {}  # Each row count has the number of its latest pass.
        self._probe = 0  # This row count is offered at the cost of the one below it, so that it gets timed.
        self._probe_allowance = 0.0
        self._start(CurveFilter(_KNOTS, _SHAPE, [math.log(one_row_seconds) + each for each in _GUESS]), 4.0, 1.0)

    @classmethod
    def measured_before(cls, log_seconds: Sequence[float]) -> "CostCurve":
        """From an earlier run, whose shape should still hold, though the machine's load may not."""
        if not all(abs(value) < 30 for value in log_seconds):
            raise ValueError("not a cost curve")
        curve = cls(1.0)
        curve._start(CurveFilter(_KNOTS, _SHAPE, log_seconds), 0.5**2, 1 / 8)
        return curve

    @property
    def log_seconds(self) -> list[float]:
        """By knot."""
        return [round(value, 4) for value in self._filter.mean]

    def branch(self) -> "CostCurve":
        """A copy to start from in other conditions."""
        curve = CostCurve(1.0)
        curve._start(self._filter.copy(), 0.2**2, 1 / 8)
        return curve

    def observe(self, rows: int, seconds: float) -> None:
        expected = self._filter.expected(rows)
        # Optimism has cost only as much as it proved wrong.
        lost = max(min(math.exp(expected), seconds) - self.seconds(rows), 0)
        self._allowance = min(self._allowance + _EXPLORING_SHARE * seconds - lost, seconds)
        error = math.log(max(seconds, 1e-9) / max(rows / _KNOTS[-1], 1)) - expected
        self._filter.widen(_DRIFT, _PROBE_DOUBT if rows == self._probe else _SHAPE_DRIFT)
        limit = 2.5 * math.sqrt(self._filter.variance(rows) + _NOISE)
        surprise = math.copysign(1, error) if abs(error) > limit else 0.0
        # An outlier on the fast side is believed at once. One on the slow side is ignored unless it happens again.
        changed = surprise < 0 or (surprise > 0 and (self._surprise > 0 or rows in self._suspects))
        self._surprise, self._last_rows = surprise, rows
        if changed:
            # A slowdown raises all row counts alike. If only this one rose, it would never be run and corrected.
            # Its end lowers them all again. If only this one fell, the others would stay dear.
            is_own_gain = surprise < 0 and self._slowdown < -error / 2
            self._slowdown = max(self._slowdown + error, 0.0)
            self._filter.widen(min(error**2, 1) / 4, min(error**2, 1) * 4 * is_own_gain)
        self._slowdown *= _SLOWDOWN_DECAY
        if changed or not surprise:
            self._suspects.discard(rows)
            self._filter.update(rows, error, _NOISE)
        else:
            self._suspects.add(rows)
        self._hope()
        self._choose_probe(rows, seconds, was_quicker=surprise < 0)

    def in_doubt(self, rows: int, gain: float) -> bool:
        """Whether the cost of `rows`, relative to the last pass, is too uncertain to believe in this gain over it."""
        doubt = min(max(gain, _MIN_DOUBT), _MAX_DOUBT)
        return self._filter.variance_between(rows, self._last_rows or rows) > doubt**2

    def seconds(self, rows: int) -> float:
        """For all but very many rows it is optimistic where it is uncertain, so that those counts get measured."""
        if rows > _TABLE_ROWS:
            return math.exp(self._filter.expected(rows)) * max(rows / _KNOTS[-1], 1)
        return self._filter.hoped_exp(rows) if rows else 0.0

    def seconds_from(self, rows: int, most_added: int) -> list[float]:
        """For `rows`, and each larger count that a draft may bring it to."""
        seconds = self._filter.hoped_exps(rows, min(rows + most_added, _TABLE_ROWS) + 1) or [self.seconds(rows)]
        if rows > 1 and seconds[0] > 1.01 * math.exp(self._filter.expected(rows)):
            # Smaller counts, which a batch never times, have lifted this one. That would make further rows look free.
            logs = map(self._filter.expected, range(rows, rows + len(seconds)))
            least_rise = 1 + _MIN_SLOPE / (rows + len(seconds))
            seconds = list(accumulate(map(math.exp, logs), lambda below, own: max(own, below * least_rise)))
        if 1 < (index := self._probe - rows) < len(seconds):
            seconds[index] = seconds[index - 1]
        return seconds

    def rise_on_doubling(self, rows: int) -> float:
        """0 if twice as many rows are free, and 1 if they take twice as long. It has no optimism.

        That count may never have been timed, but its rows cannot be cheaper than those of a prompt.
        """
        expected = self._filter.expected
        in_prefill = min(math.exp(expected(many)) / many for many in _PREFILL_ROWS)
        return max(math.exp(expected(2 * rows)), 2 * rows * in_prefill) / math.exp(expected(rows)) - 1

    def _choose_probe(self, rows: int, seconds: float, *, was_quicker: bool) -> None:
        """A count that was timed in a busy spell can seem far too dear for optimism to reach, and would stay so."""
        saved = 0.0 if rows == self._probe else self._probe_allowance
        # If this count has become quicker, the next one may have too.
        self._probe_allowance = seconds if was_quicker else min(saved + _PROBING_SHARE * seconds, seconds)
        self._num_passes += 1
        self._last_timed[rows], self._probe = self._num_passes, 0
        age = self._num_passes - self._last_timed.get(rows + 1, -_FORGOTTEN_AFTER)
        if rows and age >= _STALE_AFTER:
            added = self.seconds(rows + 1) - self.seconds(rows)
            is_implausible = added > 1.5 * self.seconds(rows) / rows  # A row seldom costs more than the average one.
            if added < self._probe_allowance or (is_implausible and age >= _FORGOTTEN_AFTER):
                self._probe = rows + 1

    def _start(self, estimate: CurveFilter, level_variance: float, shape_share: float) -> None:
        self._filter = estimate
        estimate.widen(level_variance, shape_share)
        self._hope()

    def _hope(self) -> None:
        """Where more rows seem to cost less, that is believed: only an estimate that is too low gets run and corrected.

        One row gets no benefit of the doubt, since `in_doubt` has it measured.
        """
        self._filter.hope(self._last_rows, 0.06, 0.18 * (self._allowance >= 0), _MIN_SLOPE)


class Costs:
    """One network's curves: one for each doubling of the context, since attention makes rows cost more as it grows."""

    def __init__(self) -> None:
        self._curves: dict[int, CostCurve] = {}
        self._warm_ups_in_a_row = 0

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

    def observe(self, context: int, rows: int, seconds: float, *, warmed_up: bool = False) -> bool:
        """Returns whether the timing counts. It does not if the pass `warmed_up`: see `Runtime.num_warm_ups`."""
        self._warm_ups_in_a_row = self._warm_ups_in_a_row + 1 if warmed_up else 0
        if 0 < self._warm_ups_in_a_row <= _MAX_WARM_UPS:
            return False
        self._curves[_band(context)] = curve = self.at(context, max(seconds, 1e-9))
        curve.observe(rows, seconds)
        return True


def _band(context: int) -> int:
    return (context // 512).bit_length()
