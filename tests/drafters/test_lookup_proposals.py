"""The lookup drafter, against a search written the slow way."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.scripted import GREEDY

from tokenleap import Engine
from tokenleap.drafters.lookup import LookupDrafter
from tokenleap.engine.request import Request
from tokenleap.engine.running import RunningRequest
from tokenleap.engine.tree import DraftPolicy, MergedTree

TEXTS = st.lists(st.integers(0, 3), min_size=1, max_size=30)


def proposals(target, text, earlier=()):
    drafter = LookupDrafter(100)
    state, request = drafter.new_state(), RunningRequest(target.tokenizer, Request(text, 50, GREEDY))
    for other in earlier:
        drafter.begin(state, other[:1], 0, request.keys)
        drafter.end(state, other)
    drafter.begin(state, text[:1], 0, request.keys)
    request.decoding = True
    tree = MergedTree(request, DraftPolicy("chain", 6, tiny.VOCAB), lambda name, confidences: confidences)
    assert list(drafter.propose([tree], [state])) == []
    return [tree.tokens[node] for node in tree.candidates()]


@given(TEXTS)
def test_the_first_proposal_followed_the_longest_match(target, text):
    expected = set()
    for length in range(1, len(text)):
        expected = {
            text[end] for end in range(length, len(text)) if text[end - length : end] == text[-length:]
        } or expected
    first = set(proposals(target, text)[:1])
    assert first <= expected
    assert bool(first) == bool(expected)


def test_a_repetition_continues_past_the_end_of_the_text(target):
    assert proposals(target, [9, 1, 2, 1, 2, 1]) == [2, 1, 2, 1, 2, 1]


def test_earlier_requests_are_searched_but_not_run_together(target):
    assert proposals(target, [7, 1, 2], earlier=[[1, 2, 3, 4], [5, 6]]) == [3, 4]


@pytest.mark.parametrize(("confidence", "expected"), [(0.0, 0.6), (0.5, 3 / 11), (0.9, 9 / 409)])
def test_lookup_counts_only_as_far_as_a_network_is_in_doubt(target, confidence, expected):
    request = RunningRequest(target.tokenizer, Request([1], 50, GREEDY))
    request.decoding = True
    tree = MergedTree(request, DraftPolicy("tree", 6, tiny.VOCAB), lambda name, confidences: confidences)
    copied = tree.add_proposal("lookup", 0, 5, 0.6)
    tree.add_proposal("model", 0, 6, confidence)
    assert tree.chances[copied] == pytest.approx(expected)


def test_an_engine_copies_its_last_answer_until_it_is_reset(target):
    engine = Engine(target, "lookup", schedule="chain", max_draft=9)
    steps = []
    for reset in (False, True, False):
        steps.append(engine.generate(tiny.some_tokens(20), max_tokens=41, sampling=GREEDY).stats.steps)
        if reset:
            engine.reset()
    assert steps[0] == steps[2] > 15
    assert steps[1] == 4
