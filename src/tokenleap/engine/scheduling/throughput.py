"""The scheduler's arithmetic: what a step is worth, and what a draft pass would add. Nothing here changes state.

    worth(n) = the n highest survivals - pace * (the target's time with those rows - its time without them)

The pace is the tokens per second of recent steps. It is the price of time: a second that this step saves goes to later
steps, which make that many tokens of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tokenleap.drafters.protocol import DraftPass
from tokenleap.engine.tree import MergedTree

# A forecast covers up to this many draft passes. Costs have steps, so a pass that does not pay alone may pay with those
# after it.
_LOOK_AHEAD = 4
# Drafting starts only for this much gain, since the best of several uncertain options looks better than it is.
_MARGIN = 0.02
_USUAL_ANSWER = 128  # tokens


class Prices(NamedTuple):
    """What rows and time cost in one step."""

    certain_tokens: int  # Each request yields one token, and each prefill row counts as one.
    pass_seconds: Sequence[float]  # The target's pass takes pass_seconds[n] if it verifies n proposals.
    pace: float  # in tokens per second

    @property
    def plain_throughput(self) -> float:
        return self.certain_tokens / self.pass_seconds[0]

    @property
    def cheapest_row(self) -> float:
        """The lowest average price of the proposals' rows, in tokens."""
        seconds = self.pass_seconds
        counts = (count for count in (1, 2, 4, 8, 16, len(seconds) - 1) if 0 < count < len(seconds))
        return self.pace * min(((seconds[count] - seconds[0]) / count for count in counts), default=0.0)

    def best(self, survivals: Sequence[float]) -> tuple[float, int]:
        """The highest worth(n), in tokens, and its n."""
        seconds, pace = self.pass_seconds, self.pace
        tokens, best_worth, best_count = pace * seconds[0], 0.0, 0
        for count, survival in enumerate(sorted(survivals, reverse=True)[: len(seconds) - 1], 1):
            tokens += survival
            worth = tokens - pace * seconds[count]
            if worth > best_worth:
                best_worth, best_count = worth, count
        return best_worth, best_count

    def count_to_verify(self, ranked: Sequence[float], drafting_seconds: float) -> int:
        """For survivals in falling order. A step that beats the pace is in an easy stretch, which is likely to go on.

        The tokens that it leaves will then be cheap too, so its time is priced halfway to its own speed.
        """
        count = self.best(ranked)[1]
        for _ in range(2):
            speed = (self.certain_tokens + sum(ranked[:count])) / (self.pass_seconds[count] + drafting_seconds)
            if speed > self.pace:
                count = Prices(self.certain_tokens, self.pass_seconds, (self.pace + speed) / 2).best(ranked)[1]
        return count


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


def pays(
    prices: Prices,
    trees: Sequence[MergedTree],
    forecasts: Sequence[Forecast],
    draft_pass: DraftPass,
    seconds: float,
    backlog_seconds: float,
    *,
    first: bool,
) -> bool:
    """Whether a draft pass of `seconds` adds more to the step's worth than its time costs.

    Reading the backlog is shared among the tokens to come. `first` says that the drafter has not run yet in this step.
    """
    known = [survival for tree in trees for survival in tree.survivals[1:]]
    needed, count = prices.best(known)
    if first:
        # The pace may be this drafter's own doing, and it sleeps if left out. So it need only beat going without.
        seconds_without = prices.pass_seconds[count]
        tokens_without = prices.certain_tokens + needed + prices.pace * (seconds_without - prices.pass_seconds[0])
        prices = Prices(prices.certain_tokens, prices.pass_seconds, min(prices.pace, tokens_without / seconds_without))
        needed = prices.best(known)[0]
        seconds *= draft_pass.passes_per_token
        needed += _MARGIN * (prices.certain_tokens + needed)
    reading_per_token = backlog_seconds and backlog_seconds / sum(map(tokens_to_come, trees))
    survivals = [survival for each in forecasts for survival in each.survivals]
    for passes in range(1, _LOOK_AHEAD + 1 if draft_pass.repeats else 2):
        worth = prices.best(survivals)[0]
        if worth > needed + prices.pace * (passes * seconds + reading_per_token * (prices.certain_tokens + worth)):
            return True
        survivals += [each.tip * each.hit_rate**passes for each in forecasts if passes <= each.room]
    return False


def tokens_to_come(tree: MergedTree) -> int:
    """A guess: an answer that is already long goes on for as long again."""
    return min(tree.request.remaining, max(tree.request.stats.generated, _USUAL_ANSWER))
