"""Runs the draft passes that should pay, and picks the proposals to verify, for the most tokens per second.

`throughput` has the formulas, `status` says when a drafter sleeps, and `profile` holds what has been learnt.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tokenleap.drafters.forced import ForcedDrafter
from tokenleap.drafters.protocol import ROOT, Drafter, DraftPass, NotFiniteError
from tokenleap.engine.running import RunningRequest
from tokenleap.engine.scheduling.calibration import MAX_CHANCE, DecayedRate, DecodingMode
from tokenleap.engine.scheduling.costs import CostCurve
from tokenleap.engine.scheduling.profile import DrafterProfile, Profile
from tokenleap.engine.scheduling.status import TRIAL_SHARE, DrafterStatus, State
from tokenleap.engine.scheduling.throughput import Forecast, Prices, forecast, pays, tokens_to_come
from tokenleap.engine.tree import DraftPolicy, MergedTree
from tokenleap.errors import DraftError
from tokenleap.models.runner import SequenceInput
from tokenleap.reporting import log

Clock = Callable[[], float]

# A trusted drafter may spend this share of the time that the rest of an answer should take on reading its backlog.
_READING_SHARE = 0.15
# In a batch, drafts may save less time than that. There, reading gets at most this share of what they have been saving.
_SHARE_OF_GAIN = 0.5
_GAIN_DECAY = 0.97  # That saving follows about thirty steps, so that one easy stretch cannot start a long read.
_FIRST_GUESS_SECONDS = 0.03  # This is the guess for a target pass. Only ratios matter until one is measured.
_MIN_BACKLOG = 24  # A drafter may always read this many tokens, since a trial with less context would say little.
_STEPS_PER_SAVE = 16
_PACE_DECAY = 0.8  # The pace follows about five steps, since easy and hard text come in stretches.
# A node is worth following at this share of the survival that pays for a row, since a later drafter may raise it.
_DOUBTFUL_SHARE = 0.5
# If a further row for each request of a batch adds this share to the pass, no draft network can repay its own time.
# Trying would be dear, since it would first read every request's text.
_SATURATED = 0.65


class SchedulerOutput(NamedTuple):
    """For each request, its tree and the nodes to verify: the root first, and each after its parent."""

    trees: list[MergedTree]
    nodes: list[list[int]]


class Scheduler:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        policy: DraftPolicy,
        clock: Clock,
        profile: Profile,
        num_warm_ups: Callable[[], int],
    ) -> None:
        self.profile = profile
        self._drafters = drafters
        self._policy = policy
        self._adaptive = policy.schedule == "auto"
        self._clock = clock
        self._num_warm_ups = num_warm_ups
        self._warm_ups_before_pass = 0
        self._warned: set[str] = set()
        self._unsaved_steps = 0
        # These say how much faster than plain decoding the recent steps were, for each doubling of the batch.
        self._speed_ups: defaultdict[int, DecayedRate] = defaultdict(partial(DecayedRate, _PACE_DECAY))
        self._lasting_speed_ups: defaultdict[int, DecayedRate] = defaultdict(partial(DecayedRate, _GAIN_DECAY))

    def admit(self, request: RunningRequest) -> None:
        for drafter in (*self._drafters, *request.drafters):
            profile = self.profile.drafters.get(drafter.name) or DrafterProfile()
            request.statuses[drafter.name] = status = DrafterStatus(profile, _mode_of(request))
            if not self._adaptive:
                status.state = State.TRUSTED

    def release(self, request: RunningRequest) -> None:
        for name, status in request.statuses.items():
            if profile := self.profile.drafters.get(name):
                profile.calibrations[_mode_of(request)].absorb(status.calibration)
                profile.sleep_seconds = status.sleep_seconds
        if self._unsaved_steps >= _STEPS_PER_SAVE:
            self._unsaved_steps = 0
            self.profile.save()

    def reset(self) -> None:
        """Drops the calibrations. Costs and overall hit rates stay, as they do between runs."""
        for profile in self.profile.drafters.values():
            profile.calibrations.clear()
        self._speed_ups.clear()
        self._lasting_speed_ups.clear()

    def schedule(self, requests: Sequence[RunningRequest], prefill_rows: int = 0) -> SchedulerOutput:
        """Drafts for requests that are decoding, in a pass that has `prefill_rows` other rows."""
        output = self._draft(requests, prefill_rows)
        self._warm_ups_before_pass = self._num_warm_ups()
        return output

    def observe_pass(self, trees: Sequence[MergedTree], inputs: Sequence[SequenceInput], seconds: float) -> None:
        """The target took `seconds` for `inputs`. Prefill counts too: it shows what many rows cost, at no risk."""
        if not self._drafters:
            return
        # No cost is learnt while all drafters sleep, since learning would slow a pass of a few milliseconds.
        if len(inputs) > len(trees) or any(map(_anyone_awake, trees)):
            context = sum(len(each.cache.tokens) for each in inputs) // len(inputs)
            rows = sum(len(each.tokens) for each in inputs)
            warmed_up = self._num_warm_ups() > self._warm_ups_before_pass
            self.profile.target_costs.observe(context, rows, seconds, warmed_up=warmed_up)
        for tree in trees:
            for status in tree.request.statuses.values():
                status.elapse(seconds / len(trees))
        for profile in self.profile.drafters.values():
            profile.unmeasured_seconds += seconds / max(len(trees), 1)
        self._unsaved_steps += 1

    def observe_token(self, tree: MergedTree, node: int, token: int) -> None:
        """The target picked `token` after `node`. That scores every proposal made there, verified or not."""
        for name, proposals in tree.proposals[node].items():
            hit = tree.request.statuses[name].observe(proposals, token)
            if profile := self.profile.drafters.get(name):
                profile.first_choice.add(hit)

    def _draft(self, requests: Sequence[RunningRequest], prefill_rows: int) -> SchedulerOutput:
        trees = [MergedTree(request, self._policy, partial(self._chances, request)) for request in requests]
        output = SchedulerOutput(trees, [[ROOT] for _ in trees])
        if not self._drafters or not any(tree.max_depth and _anyone_awake(tree) for tree in trees):
            return output
        curve = self.profile.target_costs.at(_mean_context(trees), _FIRST_GUESS_SECONDS)
        certain = len(trees) + prefill_rows
        pass_seconds = curve.seconds_from(certain, len(trees) * self._policy.max_draft)
        speed_up = self._speed_ups[certain.bit_length()]
        prices = Prices(certain, pass_seconds, max(speed_up.rate(1.0, 0.5), 1.0) * certain / pass_seconds[0])
        least = _DOUBTFUL_SHARE * prices.cheapest_row if self._adaptive else 0.0
        for tree in trees:
            tree.min_survival = max(tree.min_survival, least)
            self._run_own(tree, tree.request.drafters)
        drafting_seconds = 0.0
        without_networks = self._adaptive and certain > 1 and _may_be_saturated(curve, certain)
        for index, drafter in enumerate(self._drafters):
            if not (without_networks and drafter.relative_cost):
                drafting_seconds += self._run_shared(index, trees, prices)
        for tree in trees:  # The grammar may force tokens again below the other drafters' proposals.
            self._run_own(tree, [own for own in tree.request.drafters if isinstance(own, ForcedDrafter)])

        ranked = [(tree.survivals[node], i, node) for i, tree in enumerate(trees) for node in tree.candidates()]
        if self._adaptive:
            ranked.sort(key=lambda entry: -entry[0])
            survivals = [survival for survival, _, _ in ranked]
            count = prices.count_to_verify(survivals, drafting_seconds)
            tokens = 1 + sum(survivals[:count]) / certain  # Both are in units of a plain step.
            duration = (pass_seconds[count] + drafting_seconds) / pass_seconds[0]
            speed_up.add(tokens, duration)
            if certain > 1:
                self._lasting_speed_ups[certain.bit_length()].add(tokens, duration)
            if not prefill_rows and curve.in_doubt(len(trees), tokens / duration - 1):
                count = 0  # This step measures plain decoding again.
            del ranked[count:]
        for _, i, node in ranked:
            output.nodes[i].append(node)
        for tree, nodes in zip(trees, output.nodes, strict=True):
            # The likeliest chain goes first, so that its keys and values are usually in place when it is committed.
            chain = {ROOT, *tree.likeliest_path(ROOT)}
            nodes.sort(key=chain.__contains__, reverse=True)
        return output

    def _chances(self, request: RunningRequest, drafter: str, confidences: Mapping[int, float]) -> Mapping[int, float]:
        if drafter == ForcedDrafter.name:
            return confidences
        if not self._adaptive:  # A fixed schedule makes the same proposals whatever came before.
            return {token: min(confidence, MAX_CHANCE) for token, confidence in confidences.items()}
        return request.statuses[drafter].calibration.chances(confidences)

    def _run_own(self, tree: MergedTree, drafters: Sequence[Drafter]) -> None:
        """A request's own drafters run no network, so there is nothing to decide."""
        for drafter in drafters if tree.max_depth else ():
            started = self._clock()
            for _ in drafter.propose([tree], [None]):
                pass
            tree.request.stats.by_drafter[drafter.name].seconds += self._clock() - started

    def _run_shared(self, index: int, trees: list[MergedTree], prices: Prices) -> float:
        """Runs one of the engine's drafters where it is awake. Returns the seconds that such a step usually takes."""
        drafter = self._drafters[index]
        self._check_pairing(drafter, trees)
        awake = [tree for tree in trees if tree.max_depth and tree.request.statuses[drafter.name].awake]
        usual_seconds = 0.0
        if not awake:
            return usual_seconds
        profile = self.profile.drafters[drafter.name]
        started, was_warm, warm_ups = self._clock(), profile.warm, self._num_warm_ups()
        try:
            usual_seconds = self._run_passes(index, trees, awake, prices)
        except (DraftError, MemoryError) as error:
            self._warn(drafter, f"going on without the {drafter.name} drafter: {error}")
            for tree in awake:
                if not isinstance(error, NotFiniteError) or tree is error.tree:
                    tree.request.statuses[drafter.name].state = State.DISMISSED
        seconds = (self._clock() - started) / len(awake)
        warm = was_warm and self._num_warm_ups() == warm_ups
        for tree in awake:
            tree.request.stats.by_drafter[drafter.name].seconds += seconds
            tree.request.statuses[drafter.name].charge(seconds if warm else 0.0)
        return usual_seconds

    def _run_passes(self, index: int, trees: list[MergedTree], awake: list[MergedTree], prices: Prices) -> float:
        drafter, context = self._drafters[index], _mean_context(awake)
        profile = self.profile.drafters[drafter.name]
        costs = profile.costs
        statuses = [tree.request.statuses[drafter.name] for tree in awake]
        guess = drafter.relative_cost * prices.pass_seconds[0] + 1e-9
        if self._adaptive and drafter.relative_cost:
            trusted_share = self._reading_share(prices.certain_tokens)
            for tree, status in zip(awake, statuses, strict=True):
                share = trusted_share if status.state is State.TRUSTED else TRIAL_SHARE
                tree.max_backlog = _max_backlog(tree, share, prices, costs[""].at(context, guess))

        passes = drafter.propose(awake, [tree.request.sequence.states[index] for tree in awake])
        draft_pass, first, usual_seconds = next(passes, None), True, 0.0
        while draft_pass is not None:
            curve = costs[draft_pass.kind].at(context, guess if first else guess / 10)
            expected = curve.seconds(draft_pass.rows)
            if self._adaptive and not (first and _is_due_a_try(draft_pass, awake, statuses)):
                forecasts = _forecasts(trees, awake, statuses, draft_pass)
                reading = curve.seconds(draft_pass.rows + draft_pass.backlog) - expected if draft_pass.backlog else 0.0
                if not pays(prices, trees, forecasts, draft_pass, expected, reading, first=first):
                    passes.close()
                    # A batch's requests wake together, so each must save up for its own reading.
                    next_try = curve.seconds(_MIN_BACKLOG) if len(trees) > 1 else expected
                    for status in statuses if first else ():
                        status.decline(next_try, profile.unmeasured_seconds)
                    break
            started, warm_ups = self._clock(), self._num_warm_ups()
            ran, draft_pass, first = draft_pass, next(passes, None), False
            seconds = self._clock() - started
            # On any backend, the first pass also records its operations and pages in its weights.
            warmed_up = not profile.warm or self._num_warm_ups() > warm_ups
            if timed := costs[ran.kind].observe(context, ran.rows + ran.backlog, seconds, warmed_up=warmed_up):
                profile.unmeasured_seconds = 0.0
            usual_seconds += seconds if timed and not ran.backlog else expected
            profile.warm = True
        return usual_seconds

    def _reading_share(self, rows: int) -> float:
        if rows == 1:
            return _READING_SHARE
        gain = 1 - 1 / self._lasting_speed_ups[rows.bit_length()].rate(1.0, 2.0)
        return min(max(_SHARE_OF_GAIN * gain, TRIAL_SHARE), _READING_SHARE)

    def _check_pairing(self, drafter: Drafter, trees: Sequence[MergedTree]) -> None:
        """A draft that was trained for one target and is hardly ever right has probably been given another."""
        if not drafter.trained_for_target:
            return
        profile = self.profile.drafters[drafter.name]
        hopeless = [status for tree in trees if (status := tree.request.statuses[drafter.name]).hopeless]
        for status in hopeless:
            status.state = State.DISMISSED
        # If a proven drafter fails on one request alone, that request's text is to blame.
        if profile.hopeless or (hopeless and not profile.proven):
            self._warn(
                drafter,
                f"only {profile.first_choice.hits:.0f} of the {drafter.name} drafter's last "
                f"{profile.first_choice.total:.0f} guesses were right. It was probably made for another model or "
                "fine-tune, or converted with the wrong captured layers, mask token or row layout",
            )

    def _warn(self, drafter: Drafter, message: str) -> None:
        """Once for each drafter, or a server would repeat it for every request."""
        if drafter.name not in self._warned:
            self._warned.add(drafter.name)
            log.warning("%s", message)


def _mode_of(request: RunningRequest) -> DecodingMode:
    return DecodingMode.GREEDY if request.sampler.greedy else DecodingMode.SAMPLED


def _may_be_saturated(curve: CostCurve, rows: int) -> bool:
    """Until the batch's own pass has been timed, there is no telling."""
    return curve.rise_on_doubling(rows) > _SATURATED or curve.in_doubt(rows, math.inf)


def _max_backlog(tree: MergedTree, share: float, prices: Prices, curve: CostCurve) -> int:
    """How many tokens the drafter can read in this share of the time that plain decoding would take from here."""
    seconds = share * tokens_to_come(tree) / prices.plain_throughput
    return max(int(seconds / curve.seconds(64) * 64), _MIN_BACKLOG)


def _is_due_a_try(draft_pass: DraftPass, awake: Sequence[MergedTree], statuses: Sequence[DrafterStatus]) -> bool:
    """A try may read only what the requests that have just woken allow. Any more has to be expected to pay.

    That holds for another request's prompt, and for a drafter that cannot skip text, such as an MTP head.
    """
    allowed = [tree.max_backlog for tree, status in zip(awake, statuses, strict=True) if status.just_woken]
    return bool(allowed) and draft_pass.backlog <= sum(allowed)


def _forecasts(
    trees: Sequence[MergedTree], awake: Sequence[MergedTree], statuses: Sequence[DrafterStatus], draft_pass: DraftPass
) -> list[Forecast]:
    drafted = zip(awake, draft_pass.nodes, statuses, strict=True)
    return [forecast(tree, nodes, status.hit_rate, draft_pass.reach) for tree, nodes, status in drafted] + [
        forecast(tree, [], 0.0, 0) for tree in trees if tree not in awake
    ]


def _anyone_awake(tree: MergedTree) -> bool:
    return any(status.awake for status in tree.request.statuses.values())


def _mean_context(trees: Sequence[MergedTree]) -> int:
    return sum(len(tree.token_ids) for tree in trees) // len(trees)
