"""Which replica gets a request."""

from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenleap.prefix_cache.keys import packed
from tokenleap.ray import prompt_index
from tokenleap.ray.placement import Placement
from tokenleap.ray.prompt_index import PromptIndex, Routed

PARALLEL = 4
prompts = st.lists(st.sampled_from([0, 1, 255, 256, 70_000]), min_size=1, max_size=6)


@given(st.lists(prompts, max_size=12), prompts)
def test_the_index_finds_the_longest_prefix_that_a_search_of_all_prompts_does(earlier, prompt):
    index = PromptIndex()
    for each in earlier:
        index.add(packed(each))
    longest = max((n for n in range(len(prompt) + 1) for each in earlier if each[:n] == prompt[:n]), default=0)
    assert index.match(Routed(packed(prompt))).length == longest


def test_the_index_forgets_the_least_recently_sent(monkeypatch):
    monkeypatch.setattr(prompt_index, "MAX_TOKENS", 30)
    index = PromptIndex()
    for token in (1, 2, 3, 1, 4):
        index.add(packed([token] * 10))
    assert [index.match(Routed(packed([token] * 10))).length for token in (1, 2, 3, 4)] == [10, 0, 10, 10]


class Sender:
    def __init__(self, stack, by_prefix=True):
        self._stack, self.placement = stack, Placement("", PARALLEL, by_prefix=by_prefix)
        self.placement.update({"a": {}, "b": {}})

    def start(self, prompt, num_choices=1, stack=None):
        """Returns the replica that now runs it."""
        call = (stack or self._stack).enter_context(self.placement.call(Routed(packed(prompt)), num_choices))
        self.placement.accepted(call.ticket, self.placement.rank(call.ticket)[0])
        return call.replica

    def finish(self, prompt):
        with ExitStack() as stack:
            return self.start(prompt, stack=stack)


@pytest.fixture
def sender():
    with ExitStack() as stack:
        yield Sender(stack)


def test_a_burst_is_spread_before_any_replica_has_accepted(sender):
    with ExitStack() as stack:
        calls = [stack.enter_context(sender.placement.call(Routed(packed([number])), 1)) for number in range(6)]
        assert sorted(sender.placement.rank(call.ticket)[0] for call in calls) == list("aaabbb")


def test_a_later_turn_follows_its_prefix_until_it_would_have_to_wait(sender):
    home = sender.finish(first := [1] * 20)
    went = [sender.start([*first, 0]) for _ in range(5)]
    assert [each == home for each in went] == [True] * PARALLEL + [False]


def test_when_all_are_full_it_follows_its_prefix_until_the_wait_is_a_batch_longer(sender):
    home = sender.start([1] * 20, PARALLEL)
    assert sender.start([2] * 20, PARALLEL) != home
    assert [sender.start([1] * 21) == home for _ in range(5)] == [True] * PARALLEL + [False]


def test_a_turn_whose_header_was_rewritten_still_follows(sender):
    home = sender.finish([*range(100), 7, 7, 7])
    assert {sender.start([*range(100), 8, 8, 8, 8, 8]) for _ in range(3)} == {home}


@pytest.mark.parametrize(("shared", "followers"), [(40, 2), (4000, 4)])
def test_a_shared_system_prompt_outweighs_load_only_if_it_is_long(sender, shared, followers):
    went = [sender.start([0] * shared + [number] * 30) for number in range(1, 5)]
    assert went.count(went[0]) == followers


def test_without_a_prefix_cache_only_load_counts():
    with ExitStack() as stack:
        sender = Sender(stack, by_prefix=False)
        assert sorted(sender.start([1] * 500) for _ in range(4)) == list("aabb")


def test_a_failed_replica_stays_out_while_ray_still_lists_it(sender):
    home = sender.finish([1] * 20)
    sender.placement.exclude(home)
    sender.placement.update({"a": {}, "b": {}})
    assert (sender.placement.num_replicas, sender.finish([1] * 21) != home) == (1, True)
