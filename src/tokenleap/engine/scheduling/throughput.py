"""What a step can be expected to yield, in tokens a second, as its draft trees stand or might grow."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenleap.drafters.protocol import DraftPass
from tokenleap.engine.scheduling.costs import CostCurve
from tokenleap.engine.tree import MergedTree

_LOOK_AHEAD = 4  # passes; costs have steps, so one that does not pay alone may pay with those after it
_MARGIN = 0.02  # for starting to draft: the best of several uncertain options looks better than it is


class ThroughputEstimate:
    def __init__(self, trees: list[MergedTree], curve: CostCurve, prefill_rows: int) -> None:
        self.trees = trees
        self.spent = 0.0  # on drafting so far
        fixed = len(trees) + prefill_rows
        self.costs = curve.table[fixed:] or [curve.seconds(fixed)]  # by number of proposals
        self._certain = fixed  # a prefill row is worth as much as a token

    def best(self, survivals: Sequence[float], extra_seconds: float = 0.0) -> tuple[float, int]:
        """The highest rate, in tokens a second, from verifying the first n of `survivals`, and that n."""
        overhead, tokens = self.spent + extra_seconds, float(self._certain)
        best_rate, best_count = tokens / (self.costs[0] + overhead), 0
        for count, survival in enumerate(survivals[: len(self.costs) - 1], 1):
            tokens += survival
            rate = tokens / (self.costs[count] + overhead)
            if rate > best_rate:
                best_rate, best_count = rate, count
        return best_rate, best_count

    def saving(self, draft_pass: DraftPass, hit_rates: Sequence[float], seconds: float, *, first: bool) -> float:
        """The seconds a token that running the stage, and perhaps more like it, should save."""
        margin = 1 + _MARGIN * first
        now = self.best(sorted((s for tree in self.trees for s in tree.survivals[1:]), reverse=True))[0]
        hopes = [_hoped(*each, draft_pass.reach) for each in zip(self.trees, draft_pass.nodes, hit_rates, strict=True)]
        survivals = [survival for hope in hopes for survival in hope.survivals]
        best = self.best(sorted(survivals, reverse=True), seconds)[0]
        for passes in range(2, _LOOK_AHEAD + 1 if draft_pass.repeats else 0):
            if best > now * margin and not draft_pass.backlog:  # only catching up needs to know by how much
                break
            survivals += [
                h.tip * rate ** (passes - 1) for h, rate in zip(hopes, hit_rates, strict=True) if passes - 1 <= h.room
            ]
            best = max(best, self.best(sorted(survivals, reverse=True), passes * seconds)[0])
        return 1 / now - margin / best


class _Hope(NamedTuple):
    survivals: list[float]
    tip: float  # the survival of the likeliest new leaf
    room: int  # how much deeper the tree may go from there


def _hoped(tree: MergedTree, expanded: Sequence[int], hit_rate: float, reach: int) -> _Hope:
    """The tree's survivals if a drafter that is right at `hit_rate` gave children to the nodes `expanded`."""
    chances = list(tree.chances)
    leaves = []  # (node, how many tokens the drafter adds below it)
    for node in expanded:
        covered = tree.likeliest_path(node)[:reach]
        for child in covered:  # a second opinion either confirms a proposal or brings a better one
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
    return _Hope(survivals[1:], tip, room)
