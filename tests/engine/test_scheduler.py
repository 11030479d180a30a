"""The scheduler on a simulated machine: the test's clock moves by what each pass is said to cost."""

import math
import random

import pytest
from support import tiny
from support.scripted import GREEDY, Scripted, make_it_say

from tokenleap.drafters.protocol import DrafterContext, DraftPass
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.request import Request
from tokenleap.engine.running import RunningRequest
from tokenleap.engine.scheduling.costs import CostCurve, Costs
from tokenleap.engine.tree import DraftPolicy

PROMPT = tiny.some_tokens(8)
ANSWER = tiny.some_tokens(1000, seed=1)


def few_rows_free(rows, position=0):
    return max(30 + rows, 8.5 * rows)


class Simulation:
    """Times are in milliseconds. `at[n]` is the time at which n tokens had been generated."""

    def __init__(
        self, target, wrong, pass_cost=few_rows_free, draft_cost=lambda position: 3, policy=("auto", 31), **script
    ):
        self.now, self.at, self.drafted = 0.0, {}, {}
        noise = random.Random(0)

        def spend(milliseconds):
            self.now += milliseconds * noise.uniform(0.95, 1.05)

        drafter = script.pop("kind", Scripted)(PROMPT + ANSWER, wrong, on_pass=lambda p: spend(draft_cost(p)), **script)
        ctx = DrafterContext(target, target.backend.runtime(1), 1100, 64)
        self._loop = loop = DecodeLoop(ctx, [drafter], DraftPolicy(*policy, tiny.VOCAB), clock=lambda: self.now / 1e3)
        self._core = self
        make_it_say(self, ANSWER)
        request = RunningRequest(target.tokenizer, Request(PROMPT, len(ANSWER), GREEDY))
        run = loop._runner.run
        loop._runner.run = lambda sequences: (
            spend(pass_cost(len(sequences[0].tokens), len(request.token_ids))),
            run(sequences),
        )[1]
        loop.attach(request)
        loop.admit(request)
        while not request.finish_reason:
            loop.step([request])
            self.at[request.stats.generated] = self.now
            self.drafted[request.stats.generated] = request.stats.drafted

    def cost(self, start, end):
        """Milliseconds a token."""
        first, last = (min(self.at, key=lambda count: abs(count - edge)) for edge in (start, end))
        return (self.at[last] - self.at[first]) / (last - first)


def sometimes(rate, seed=0):
    rng = random.Random(seed)
    draws = [rng.random() for _ in range(1100)]
    return lambda position: draws[position] < (rate(position) if callable(rate) else rate)


def test_a_useless_drafter_sleeps_and_wakes_when_it_gets_better(target):
    run = Simulation(target, lambda position: position < 500)
    assert run.cost(1, 480) < 31 / 0.97
    assert run.cost(650, 1000) < 31 / 2.5


def test_a_drafter_that_is_never_right_gets_a_hundredth_of_the_time(target):
    draft_passes = []
    Simulation(target, lambda position: True, draft_cost=lambda position: draft_passes.append(position) or 3)
    assert 3 <= sum(position > 200 for position in draft_passes) <= 0.01 * 800 * 31 / 3


def test_deciding_to_let_it_sleep_costs_little_even_beside_a_quick_pass(target):
    class Pondered(Scripted):
        def propose(self, trees, states):
            self.on_pass(-1)
            return super().propose(trees, states)

    run = Simulation(target, lambda position: position < 500, draft_cost=lambda p: 2 if p < 0 else 3, kind=Pondered)
    assert run.cost(1, 480) < 31 / 0.97
    assert run.cost(700, 1000) < 31 / 2.3


@pytest.mark.parametrize("seed", [0, 3])
def test_no_drafting_while_rows_cost_as_much_as_passes(target, seed):
    run = Simulation(
        target, sometimes(0.15, seed), lambda rows, position: 31 * rows if position < 500 else few_rows_free(rows)
    )
    assert run.cost(1, 480) < 31 / 0.97
    assert run.cost(800, 1000) < 31 / 1.9


def test_no_drafting_while_the_drafter_is_slow(target):
    run = Simulation(target, sometimes(0.15), draft_cost=lambda position: 40 if position < 400 else 2)
    assert run.cost(1, 380) < 31 / 0.97
    assert run.cost(800, 1000) < 31 / 1.9


def test_a_slow_first_pass_is_not_taken_for_the_drafters_cost(target):
    costs = iter([400])
    run = Simulation(target, sometimes(0.15), draft_cost=lambda position: next(costs, 3))
    assert run.cost(10, 150) < 31 / 1.9


def test_auto_is_near_the_best_fixed_length_on_easy_and_on_hard_stretches(target):
    wrong = sometimes(lambda position: 0.7 if position // 250 % 2 else 0.03)
    auto = Simulation(target, wrong, confidence=0.7)
    fixed = [Simulation(target, wrong, policy=("chain", length)) for length in (0, 1, 2, 3, 4, 6, 8)]
    for start in range(0, 1000, 250):
        assert auto.cost(start, start + 240) < 1.05 * min(run.cost(start, start + 240) for run in fixed)


def test_the_schedule_jumps_over_a_step_in_the_cost(target):
    run = Simulation(
        target, sometimes(0.02), lambda rows, position: 30 if rows == 1 else 75 + rows, lambda position: 0.1
    )
    assert run.cost(300, 1000) < 12


def test_a_row_count_that_once_seemed_dear_is_timed_again():
    def cost(rows):
        return [45, 50, 59, 70, 83, 96][rows - 1]

    curve = CostCurve(1.0)
    for rows in [1, 2, 3, 4, 5, 6] * 10:
        curve.observe(rows, 82 if rows == 4 else cost(rows))
    chosen = []
    for _ in range(100):  # a fourth row is worth 15 ms, and a fifth nothing
        seconds = curve.seconds_from(1, 5)
        chosen.append(4 if seconds[3] - seconds[2] < 15 else 3)
        curve.observe(chosen[-1], cost(chosen[-1]))
    assert (chosen[:10], chosen[-10:]) == ([3] * 10, [4] * 10)


def test_the_likeliest_chain_has_the_first_rows_of_a_tree(target):
    class Forked(Scripted):
        def propose(self, trees, states):
            (tree,) = trees
            likely, unlikely = (tree.add_proposal(self.name, 0, *each) for each in [(10, 0.5), (20, 0.4)])
            tree.add_proposal(self.name, unlikely, 21, 0.9)
            tree.add_proposal(self.name, likely, 11, 0.5)
            yield from ()

    ctx, passes = DrafterContext(target, target.backend.runtime(1), 100, 64), []
    loop = DecodeLoop(ctx, [Forked([])], DraftPolicy("tree", 4, tiny.VOCAB))
    run, request = loop._runner.run, RunningRequest(target.tokenizer, Request(PROMPT, 20, GREEDY))
    loop._runner.run = lambda sequences: passes.extend(sequences) or run(sequences)
    loop.attach(request)
    loop.admit(request)
    for _ in range(2):
        loop.step([request])
    assert (passes[1].tokens[1:], passes[1].parents) == ([10, 11, 20, 21], [-1, 0, 1, 0, 3])


def test_one_count_that_seems_dear_does_not_lift_those_above_it():
    milliseconds = [32, 56, 38, 37, 43, 46, 48, 54, 59, 67, 74, 80, 87, 93, 98, 104, 125, 144, 180, 260, 340, 681, 1362]
    curve = CostCurve.measured_before([math.log(each) for each in [*milliseconds, 5450]])
    two, three, four, five = curve.seconds_from(1, 4)[1:]
    assert 32 < two < three < four <= 37 < five <= 43


def test_a_first_pass_of_prefill_leaves_room_to_explore():
    costs = Costs()
    costs.observe(0, 64, few_rows_free(64))
    for _ in range(50):
        costs.observe(0, 1, few_rows_free(1))
    curve = costs.at(0, 1.0)
    assert curve.seconds(8) < 0.95 * math.exp(curve.log_seconds[7])


def test_a_stale_cost_of_one_row_does_not_make_a_batchs_further_rows_look_free():
    curve = CostCurve(1.0)
    for rows in [1, 2] * 20:
        curve.observe(rows, 90)
    for rows in [4, 5, 6] * 20:
        curve.observe(rows, 10 * rows)
    assert curve.seconds_from(4, 2) == pytest.approx([40, 50, 60], rel=0.1)


def test_prefill_shows_that_a_batch_has_no_free_rows_before_any_is_tried():
    curve = CostCurve(1.0)
    for rows in [256, 64, 4] * 5:
        curve.observe(rows, 10 * rows)
    assert curve.rise_on_doubling(4) == pytest.approx(1, abs=0.1)


def test_catching_up_waits_until_the_answer_is_long_enough_to_repay_it(target):
    class Behind(Scripted):
        caught_up = False

        def propose(self, trees, states):
            if not self.caught_up:
                yield DraftPass([[0]], 1, backlog=20000, repeats=True)
                self.caught_up = True
            yield from super().propose(trees, states)

    run = Simulation(target, sometimes(0.1), kind=Behind)
    assert run.drafted[200] == 0
    assert run.cost(800, 1000) < 31 / 2


def test_costs_are_learnt_through_noise_and_hiccups():
    rng, curve = random.Random(0), CostCurve(1.0)
    for step in range(400):
        rows = rng.choice([1, 2, 3, 4, 5, 8, 16])
        curve.observe(rows, few_rows_free(rows) * rng.uniform(0.9, 1.1) * (10 if step % 37 == 20 else 1))
    for rows in (1, 4, 5, 8, 12, 16):
        assert curve.seconds(rows) == pytest.approx(few_rows_free(rows), rel=0.12)


@pytest.mark.parametrize("spell", [2, 3, 5])
def test_a_spell_of_slow_passes_is_not_taken_for_the_cost_of_their_rows(spell):
    curve = CostCurve(1.0)
    for rows in [1, 2, 3, 4, 3, 3] * 20:
        curve.observe(rows, few_rows_free(rows))
    for _ in range(spell):
        curve.observe(3, 1.8 * few_rows_free(3))
    for _ in range(4):
        curve.observe(1, few_rows_free(1))
    assert curve.seconds(3) / curve.seconds(1) == pytest.approx(few_rows_free(3) / few_rows_free(1), rel=0.25)


def test_slow_spells_leave_no_mark_on_the_row_counts_that_were_not_run():
    curve = CostCurve(1.0)
    for rows in [1, 2, 4, 8] * 10:
        curve.observe(rows, few_rows_free(rows))
    for load in ([1.7] * 3 + [1] * 10) * 5:
        curve.observe(8, load * few_rows_free(8))
    assert curve.seconds(1) == pytest.approx(few_rows_free(1), rel=0.15)
