"""The choice between reading weights in one stream and in several, on a simulated clock."""

import random

import pytest
from support import tiny
from support.scripted import GREEDY

from tokenleap import Engine
from tokenleap.backends.cpu import _native
from tokenleap.backends.cpu.streams import StreamChoice


def tried(cost, rows, stream_rows=2):
    """The choice after passes of these row counts, and whether each pass read several streams."""
    elapsed, ways = [], []
    choice = StreamChoice(stream_rows, lambda: sum(elapsed))

    def run(several):
        elapsed.append(cost(len(ways), rows[len(ways)], several))
        ways.append(several)

    while not choice.settled and len(ways) < len(rows):
        choice.trial(rows[len(ways)], run)
    return choice, ways


@pytest.mark.parametrize(("ratio", "several"), [(0.7, True), (0.85, True), (1.15, False), (1.7, False)])
@pytest.mark.parametrize("seed", range(5))
def test_the_faster_way_wins_despite_a_cold_start_a_change_of_load_and_other_row_counts(ratio, several, seed):
    rng = random.Random(seed)

    def cost(index, rows, several):
        return rows * (ratio if several else 1) * rng.uniform(0.95, 1.05) * (20 if index == 0 else 1 + (index > 8))

    choice, _ = tried(cost, rng.choices([1, 2, 5], k=60))
    assert (choice.settled, choice.several) == (True, several)


def test_one_stream_wins_a_tie():
    choice, ways = tried(lambda *_: 1.0, [1] * 30)
    assert ways == [False, True] * 5
    assert (choice.settled, choice.several) == (True, False)


def test_drafted_passes_decide_where_the_kernels_can_read_them_in_streams():
    choice, ways = tried(lambda index, rows, several: rows * (0.9 if several else 1), [4, 4, 6] * 9, stream_rows=6)
    assert (choice.settled, choice.several) == (True, True)
    assert ways == [False, True, True] * 4 + [False, True]


def test_drafted_passes_alone_settle_it_where_streams_take_eight_rows():
    choice, _ = tried(lambda index, rows, several: rows * (0.9 if several else 1), [7, 8] * 6, stream_rows=8)
    assert (choice.settled, choice.several) == (True, True)


def test_ways_that_win_by_turns_are_not_tried_for_ever():
    choice, ways = tried(lambda index, rows, several: 1 + several * (0.1 if index % 4 == 1 else -0.1), [1] * 100)
    assert (choice.settled, len(ways)) == (True, 62)


def test_longer_passes_and_those_without_sequences_are_no_trials():
    choice, ways = tried(lambda *_: 1.0, [0, 3, 64] * 20)
    assert not choice.settled
    assert ways == [False] * 60


def test_an_engine_tries_both_ways_and_then_keeps_to_one(target, monkeypatch):
    ways, run = [], _native.Plan.run

    def noted(plan, executor, segments, streams, step):
        ways.append(streams)
        return run(plan, executor, segments, streams, step)

    monkeypatch.setattr(_native.Plan, "run", noted)
    Engine(target, "none").generate(tiny.some_tokens(30), max_tokens=70, sampling=GREEDY)
    assert ways[1:11] == [False, True] * 5
    assert len(set(ways[63:])) == 1
