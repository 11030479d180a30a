"""The scheduler's arithmetic: how fast a step should be, and what a draft pass would add. Nothing here changes state.

throughput(n) = (certain tokens + the n highest survivals) / (drafting time + the target's time for those rows)
"""

from collections.abc import Sequence
from typing import NamedTuple

from tokenleap.drafters.protocol import DraftPass
from tokenleap.engine.scheduling.costs import CostCurve
from tokenleap.engine.tree import MergedTree

# A forecast covers up to this many draft passes. Costs have steps, so a pass that does not pay alone may pay with those
# after it.
_LOOK_AHEAD = 4
# Drafting starts only for this much gain, since the best of several uncertain options looks better than it is.
_MARGIN = 0.02
_USUAL_ANSWER = 128  # tokens


class ThroughputEstimate(NamedTuple):
    """For one step, as far as its drafting has come."""

    certain_tokens: int  # Each request yields one token, and each prefill row counts as one.
    pass_seconds: Sequence[float]  # The target's pass takes pass_seconds[n] if it verifies n proposals.
    draft_seconds: float = 0.0

    @classmethod
    def of(cls, curve: CostCurve, certain_tokens: int) -> "ThroughputEstimate":
        return cls(certain_tokens, curve.seconds_from(certain_tokens))

    @property
    def plain_throughput(self) -> float:
        return self.certain_tokens / self.pass_seconds[0]

    def after(self, seconds: float) -> "ThroughputEstimate":
        """With that much more drafting time."""
        return ThroughputEstimate(self.certain_tokens, self.pass_seconds, self.draft_seconds + seconds)

    def best(self, survivals: Sequence[float]) -> tuple[float, int]:
        """The highest throughput(n), in tokens per second, and its n."""
        tokens, seconds = float(self.certain_tokens), self.pass_seconds
        best_rate, best_count = tokens / (seconds[0] + self.draft_seconds), 0
        for count, survival in enumerate(sorted(survivals, reverse=True)[: len(seconds) - 1], 1):
            tokens += survival
            rate = tokens / (seconds[count] + self.draft_seconds)
            if rate > best_rate:
                best_rate, best_count = rate, count
        return best_rate, best_count


class Forecast(NamedTuple):
    """A tree as it should be after a draft pass."""

    survivals: list[float]
    hit_rate: float
    tip: float  # The likeliest new leaf has this survival.
    room: int  # The tree may grow this much deeper below that leaf.


def forecast(tree: MergedTree, nodes: Sequence[int], hit_rate: float, reach: int) -> Forecast:
    """Supposes that a drafter which is right at `hit_rate` proposes `reach` tokens below each of `nodes`."""
    chances = list(tree.chances)
    leaves = []  # Each entry is a node, and the number of tokens that the drafter adds below it.
    for node in nodes:
        covered = tree.likeliest_path(node)[:reach]
        for child in covered:  # A second opinion either confirms a proposal or brings a better one.
            chances[child] = max(hit_rate, chances[child] + (1 - chances[child]) * hit_rate / 2)
        if len(covered) < reach:
            leaves.append((covered[-1] if covered else node, reach - len(covered)))
    survivals = [1.0]
    for parent, chance in zip(tree.parents[1:], chances[1:], strict=True):
        survivals.append(survivals[parent] * chance)
    tip, room = 0.0, 0
    for node, added in leaves:
        added = min(added, tree.max_depth - tree.depths[node])
        survivals += [survivals[node] * hit_rate**depth for depth in range(1, added + 1)]
        tip, room = max((tip, room), (survivals[node] * hit_rate**added, tree.max_depth - tree.depths[node] - added))
    return Forecast(survivals[1:], hit_rate, tip, room)


def expected_gain(
    estimate: ThroughputEstimate,
    trees: Sequence[MergedTree],
    forecasts: Sequence[Forecast],
    draft_pass: DraftPass,
    curve: CostCurve,
    *,
    first: bool,
) -> float:
    """The seconds that a draft pass should save, if such passes are run for the rest of the answers.

        gain = (1 / throughput without it - 1 / throughput with it) * tokens to come - time to read its backlog

    `curve` is the drafter's, and `first` says that it has not run yet in this step.
    """
    seconds = curve.seconds(draft_pass.rows)
    backlog_seconds = curve.seconds(draft_pass.rows + draft_pass.backlog) - seconds
    seconds *= draft_pass.passes_per_token if first else 1
    without = estimate.best([survival for tree in trees for survival in tree.survivals[1:]])[0]
    to_come = sum(map(tokens_to_come, trees))

    def gain(survivals: Sequence[float], passes: int) -> float:
        throughput = estimate.after(passes * seconds).best(survivals)[0] / (1 + _MARGIN * first)
        return (1 / without - 1 / throughput) * to_come - backlog_seconds

    survivals = [survival for each in forecasts for survival in each.survivals]
    best = gain(survivals, 1)
    for deeper in range(1, _LOOK_AHEAD if draft_pass.repeats else 0):
        if best > 0:
            break
        survivals += [each.tip * each.hit_rate**deeper for each in forecasts if deeper <= each.room]
        best = max(best, gain(survivals, 1 + deeper))
    return best


def tokens_to_come(tree: MergedTree) -> int:
    """A guess: an answer that is already long goes on for as long again."""
    return min(tree.request.remaining, max(tree.request.stats.generated, _USUAL_ANSWER))
