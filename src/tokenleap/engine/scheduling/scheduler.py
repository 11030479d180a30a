"""Decides which drafter passes to run and which proposals to verify, for the most expected tokens a second."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokenleap.drafters.forced import ForcedDrafter
from tokenleap.drafters.prediction import PredictionDrafter
from tokenleap.drafters.protocol import ROOT, Drafter, DraftPass
from tokenleap.engine.request import Request
from tokenleap.engine.scheduling.calibration import Calibration
from tokenleap.engine.scheduling.costs import CostCurve, Costs
from tokenleap.engine.scheduling.throughput import ThroughputEstimate
from tokenleap.engine.tree import DraftPolicy, MergedTree
from tokenleap.errors import DraftError
from tokenleap.reporting import log

Clock = Callable[[], float]

_PROBING_SHARE = 0.01  # of decoding time that may go to trying a sleeping drafter again
_ASKING_SHARE = 0.004  # that may go to deciding, again and again, to let it sleep
_SOUND_SLEEP, _MAX_REST = 4, 16  # passes
_TRIES_A_HIT, _MAX_PATIENCE = 4, 8
_USUAL_ANSWER = 96  # tokens
# A weak draft with the right target is right a quarter of the time; it fails this trial about once in 50,000.
_FAIR_TRIAL, _HOPELESS_RATE = 48, 0.04


@dataclass
class _Record:
    """What is known of one drafter. Its costs, and whether it fits the target at all, outlast a reset."""

    costs: defaultdict[str, Costs] = field(default_factory=lambda: defaultdict(Costs))  # by kind of stage
    calibrations: tuple[Calibration, ...] = field(default_factory=lambda: (Calibration(), Calibration()))  # by greedy
    asleep: float = 0.0  # seconds of decoding since it last ran
    resting: int = 0  # steps for which it is not even considered
    tries: int = 0  # positions at which its proposals were scored, since the engine began
    hits: int = 0
    dismissed: bool = False
    next_probe: int = 1  # in multiples of the sleep that repays one pass

    @property
    def patience(self) -> int:
        """A further multiple, for one that has hardly ever been right. A poor stretch of text does not earn it."""
        return max(min(self.tries // (_TRIES_A_HIT * (self.hits + 1)), _MAX_PATIENCE), 1)


class SchedulerOutput(NamedTuple):
    """For each request, its tree and the nodes to verify: the root first, and each after its parent."""

    trees: list[MergedTree]
    nodes: list[list[int]]
    considered: bool = True  # whether any drafter was; if not, even learning from the pass is not worth its time


class Scheduler:
    def __init__(self, drafters: Sequence[Drafter], policy: DraftPolicy, clock: Clock) -> None:
        self._drafters = drafters
        self._policy = policy
        self._clock = clock
        self._costs = Costs()
        self._records = {drafter.name: _Record() for drafter in drafters}
        self._records |= {kind.name: _Record() for kind in (PredictionDrafter, ForcedDrafter)}

    def reset(self) -> None:
        self._records = {
            name: _Record(old.costs, tries=old.tries, hits=old.hits, dismissed=old.dismissed)
            for name, old in self._records.items()
        }

    def plan(self, requests: Sequence[Request], prefill_rows: int = 0) -> SchedulerOutput:
        """Runs the drafters for requests that are decoding, in a pass that has `prefill_rows` other rows."""
        trees = [MergedTree(r, self._policy, partial(self._calibrated, r.sampler.greedy)) for r in requests]
        no_drafts = SchedulerOutput(trees, [[ROOT] for _ in trees])
        if not self._drafters or not any(tree.max_depth for tree in trees):
            return no_drafts
        awake = [(index, drafter) for index, drafter in enumerate(self._drafters) if self._is_awake(drafter)]
        if not awake and not any(request.drafters for request in requests):
            return no_drafts._replace(considered=False)
        curve = self._costs.at(_mean_context(trees), 0.03)
        # "Never slower" needs to know what plain decoding costs: once at the start, then every few hundred passes.
        if self._policy.schedule == "auto" and not prefill_rows and curve.in_doubt(len(trees)):
            return no_drafts
        estimate = ThroughputEstimate(trees, curve, prefill_rows)
        for tree in trees:
            self._draft_alone(tree, tree.request.drafters)
        for index, drafter in awake:
            try:
                self._check_pairing(drafter)
                self._draft(drafter, [request.sequence.states[index] for request in requests], estimate)
            except DraftError as error:
                log.warning("going on without the %s drafter: %s", drafter.name, error)
                self._records[drafter.name].dismissed = True
        for tree in trees:  # what the others proposed may leave the grammar no choice again
            self._draft_alone(tree, [own for own in tree.request.drafters if isinstance(own, ForcedDrafter)])

        ranked = [(tree.survivals[node], i, node) for i, tree in enumerate(trees) for node in tree.candidates()]
        if self._policy.schedule == "auto":
            ranked.sort(key=lambda entry: -entry[0])
            del ranked[estimate.best([survival for survival, _, _ in ranked])[1] :]
        nodes = [[ROOT] for _ in trees]
        for _, i, node in ranked:
            nodes[i].append(node)
        return SchedulerOutput(trees, nodes)

    def learn_cost(self, plan: SchedulerOutput, seconds: float) -> None:
        """`seconds` is how long the plan's pass took, with no prefill in it."""
        if self._drafters and plan.considered:
            self._costs.observe(_mean_context(plan.trees), sum(map(len, plan.nodes)), seconds)
        for record in self._records.values():
            record.asleep += seconds

    def learn_outcome(self, tree: MergedTree, node: int, token: int) -> None:
        """The target chose `token` after `node`. That scores all that was offered there, verified or not."""
        for name, offers in tree.offers[node].items():
            record = self._records[name]
            record.calibrations[tree.request.sampler.greedy].observe(offers, token)
            record.tries += 1
            record.hits += token in offers

    def _is_awake(self, drafter: Drafter) -> bool:
        record = self._records[drafter.name]
        if record.resting:
            record.resting -= 1
            return False
        return not record.dismissed

    def _check_pairing(self, drafter: Drafter) -> None:
        record = self._records[drafter.name]
        if drafter.trained_for_target and record.tries >= _FAIR_TRIAL and record.hits < _HOPELESS_RATE * record.tries:
            raise DraftError(
                f"only {record.hits} of its {record.tries} guesses were right. It was probably made for another model "
                "or fine-tune, or converted with the wrong captured layers, mask token or row layout"
            )

    def _calibrated(self, greedy: bool, drafter: str, confidence: float) -> float:
        if drafter == ForcedDrafter.name:
            return confidence
        if self._policy.schedule != "auto":  # a fixed schedule makes the same proposals whatever came before
            return min(confidence, 0.995)
        return self._records[drafter].calibrations[greedy].chance(confidence)

    def _draft_alone(self, tree: MergedTree, drafters: Sequence[Drafter]) -> None:
        for drafter in drafters if tree.max_depth else ():
            started = self._clock()
            for _ in drafter.propose([tree], [None]):
                pass
            tree.request.stats.by_drafter[drafter.name].seconds += self._clock() - started

    def _draft(self, drafter: Drafter, states: list[object], estimate: ThroughputEstimate) -> None:
        record, context = self._records[drafter.name], _mean_context(estimate.trees)
        guess = drafter.relative_cost * estimate.costs[0] + 1e-9
        started = self._clock()
        draft_passes = drafter.propose(estimate.trees, states)
        draft_pass, first = next(draft_passes, None), True
        while draft_pass is not None:
            curve = record.costs[draft_pass.kind].at(context, guess if first else guess / 10)
            if self._policy.schedule == "auto" and not self._pays(record, draft_pass, curve, estimate, first):
                draft_passes.close()
                if first and record.asleep > _SOUND_SLEEP * estimate.costs[0]:
                    asking = (self._clock() - started) / estimate.costs[0]
                    record.resting = min(int(asking / _ASKING_SHARE), _MAX_REST)
                break
            before = self._clock()
            ran, draft_pass, first = draft_pass, next(draft_passes, None), False
            seconds = self._clock() - before
            estimate.spent += curve.seconds(ran.rows) if ran.backlog else seconds  # catching up is not this step's cost
            record.costs[ran.kind].observe(context, ran.rows + ran.backlog, seconds)
        for tree in estimate.trees:
            tree.request.stats.by_drafter[drafter.name].seconds += (self._clock() - started) / len(estimate.trees)

    def _pays(
        self, record: _Record, draft_pass: DraftPass, curve: CostCurve, estimate: ThroughputEstimate, first: bool
    ) -> bool:
        seconds = curve.seconds(draft_pass.rows)
        hit_rates = [record.calibrations[tree.request.sampler.greedy].hit_rate for tree in estimate.trees]
        saving = estimate.saving(draft_pass, hit_rates, seconds, first=first)
        if not first:
            return saving > 0

        # Catching up is repaid over the rest of the answer, which is taken to be about as long as what has been seen.
        catching_up = curve.seconds(draft_pass.rows + draft_pass.backlog) - seconds
        horizon = sum(min(t.request.remaining, max(t.request.stats.generated, _USUAL_ANSWER)) for t in estimate.trees)
        if saving * horizon > catching_up:
            record.asleep, record.next_probe = 0.0, 1
            return True
        if record.asleep * _PROBING_SHARE < seconds * record.next_probe * record.patience:
            return False
        # The text may have changed since the drafter last ran. Try it if that is cheap; else let hope grow.
        affordable = catching_up <= 3 * _PROBING_SHARE * record.asleep
        for calibration in record.calibrations:
            calibration.doubt(hopefully=not affordable)
        if not affordable:
            record.next_probe *= 2
            return False
        record.asleep = 0.0
        return True


def _mean_context(trees: Sequence[MergedTree]) -> int:
    return sum(len(tree.token_ids) for tree in trees) // len(trees)
