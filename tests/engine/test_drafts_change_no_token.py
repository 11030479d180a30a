"""Drafts change nothing but the number of passes."""

import pytest
from support import tiny
from support.scripted import GREEDY, Scripted, on_a_steady_clock, plain

from tokenleap import Engine, Sampling, load_draft

PROMPT = tiny.some_tokens(50, seed=3)
SAMPLINGS = {
    "greedy": GREEDY,
    "sampled": Sampling(seed=5),
    "unfiltered": Sampling(temperature=1.3, top_k=0, top_p=1, seed=6),
    "repeat": Sampling(temperature=0, repeat_penalty=1.7),
    "more repeat": Sampling(temperature=0, repeat_penalty=0.6),
    "presence": Sampling(seed=1, presence_penalty=2),
    "more presence": Sampling(seed=1, presence_penalty=-2),
    "frequency": Sampling(temperature=0, frequency_penalty=1),
    "more frequency": Sampling(seed=2, frequency_penalty=-0.7),
    "window": Sampling(seed=3, repeat_last_n=5, repeat_penalty=0.7, frequency_penalty=0.5),
    "typical": Sampling(seed=4, top_k=0, top_n_sigma=1.5, typical_p=0.8),
    "xtc": Sampling(temperature=0, seed=5, xtc_probability=0.4),
    "dry": Sampling(0, repeat_penalty=0.5, dry_multiplier=1, dry_allowed_length=1, dry_sequence_breakers=["e", "TT"]),
}


@pytest.mark.parametrize("length", range(17))
def test_every_draft_length_gives_one_output(target, length):
    expected = plain(target, PROMPT, 60).tokens
    draft = Scripted(PROMPT + expected, lambda position: position % 7 == 0 or position % 11 == 0)
    result = Engine(target, draft, schedule="chain", max_draft=length).generate(PROMPT, max_tokens=60, sampling=GREEDY)
    assert result.tokens == expected
    assert (result.stats.accepted > 0) == (length > 0)
    assert result.stats.generated == 1 + result.stats.steps + result.stats.accepted


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("schedule", ["auto", "chain", "tree"])
def test_a_partly_right_model_and_lookup(target, sibling_folder, sampling, schedule):
    engine = on_a_steady_clock(Engine(target, ["lookup", sibling_folder], schedule=schedule, max_draft=9, batch=13))
    result = engine.generate(PROMPT, max_tokens=80, sampling=SAMPLINGS[sampling])
    expected = plain(target, PROMPT, 80, SAMPLINGS[sampling])
    assert (result.tokens, result.text) == (expected.tokens, expected.text)
    assert 10 < result.stats.accepted < result.stats.drafted


def test_an_always_wrong_drafter(target):
    expected = plain(target, PROMPT, 30).tokens
    engine = Engine(target, Scripted(PROMPT + expected, lambda position: True), schedule="chain", max_draft=4)
    result = engine.generate(PROMPT, max_tokens=30, sampling=GREEDY)
    assert (result.tokens, result.stats.steps, result.stats.acceptance_rate) == (expected, 29, 0)
    assert result.stats.drafted > 100


def test_the_walk_follows_side_branches(target):
    expected = plain(target, PROMPT, 41).tokens
    engine = Engine(target, Scripted(PROMPT + expected, decoy=True), schedule="tree", max_draft=6)
    result = engine.generate(PROMPT, max_tokens=41, sampling=GREEDY)
    assert (result.tokens, result.stats.steps) == (expected, 10)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_model_drafting_for_itself_is_always_accepted(target, llama_folder, sampling):
    engine = Engine(target, load_draft(llama_folder), schedule="chain", max_draft=5)
    stats = engine.generate(PROMPT, max_tokens=61, sampling=SAMPLINGS[sampling]).stats
    assert (stats.steps, stats.drafted, stats.accepted) == (10, 50, 50)


def test_a_model_checks_lookups_guesses_without_losing_its_place(target):
    sampling = Sampling(temperature=0, presence_penalty=-4)  # which makes the text repeat itself
    engine = Engine(target, ["lookup", target], schedule="tree", max_draft=12)
    result = engine.generate(PROMPT, max_tokens=100, sampling=sampling)
    assert result.tokens == plain(target, PROMPT, 100, sampling).tokens
    assert min(stats.accepted for stats in result.stats.by_drafter.values()) > 0
    assert result.stats.steps < 30


def test_a_warm_prefix_cache_gives_the_same_proposals(target, sibling_folder):
    engine = Engine(target, sibling_folder, schedule="tree", max_draft=6)

    def rounds(prompt):
        generation = engine.begin(prompt, max_tokens=40, sampling=GREEDY)
        return [(step.tokens, generation.stats.drafted) for step in generation], generation.stats.cached_tokens

    cold, cached = rounds(PROMPT)
    assert cached == 0
    assert rounds(PROMPT) == (cold, 49)
    engine.reset()
    rounds([*PROMPT[:20], 1, 2, 3])
    assert rounds(PROMPT) == (cold, 20)
    engine.reset()
    assert rounds(PROMPT) == (cold, 0)
