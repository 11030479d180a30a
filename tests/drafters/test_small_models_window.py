"""What a small model reads of a text that is long, or that it may not be worth reading."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.batches import running_in
from support.scripted import GREEDY, plain

from tokenleap import Engine, load_model
from tokenleap.backends.cache import CacheLayout
from tokenleap.drafters.window import SavedWindows, Window
from tokenleap.prefix_cache.keys import Sharing, TextKeys
from tokenleap.prefix_cache.prefixes import CacheManager, PrefixCache

TEXT = list(range(5000))  # each token names its position


def reader(target, size):
    window = Window(CacheLayout(target.backend.runtime(1), [], size).new_cache(), size)
    window.keys = TextKeys(Sharing(), [])

    def read(length, limit, text=TEXT):
        tokens = window.unread(text[:length], limit)
        window.cache.tokens += tokens
        return len(tokens)

    return window, read


@given(st.lists(st.tuples(st.integers(1, 150), st.sampled_from([24, 40, 10**6]), st.booleans()), max_size=25))
def test_it_holds_the_start_and_the_end_in_order_and_within_its_limits(target, steps):
    (window, read), length = reader(target, 100), 0
    for added, limit, declined in steps:
        length += added
        if declined:
            window.unread(TEXT[:length], limit)
            continue
        assert read(length, limit) <= limit
        held, text = window.cache.tokens, TEXT[: length - 1]
        assert len(held) <= 100 and all(a < b for a, b in pairwise(held))
        assert held[:4] == text[:4] and held[-1:] == text[-1:]
        if limit > 100 and length <= 100:
            assert held == text


def test_a_doubtful_draft_reads_the_end_and_a_trusted_one_all_of_it_once(target):
    window, read = reader(target, 2048)
    assert read(501, 24) == 24 and window.cache.tokens == [0, 1, 2, 3, *range(480, 500)]
    assert [read(503, 24), read(505, 30), read(507, 1000), read(509, 1000)] == [2, 2, 502, 2]
    assert window.cache.tokens == TEXT[:508]


def test_sliding_over_a_long_text_reads_each_token_about_twice(target):
    _, read = reader(target, 200)
    assert 4990 < sum(read(length, 10**6) for length in range(2, 5000, 3)) < 2.1 * 5000


def test_the_next_turn_keeps_a_window_with_gaps_and_another_text_does_not(target):
    first, read = reader(target, 2048)
    read(1001, 300)
    saved = SavedWindows(PrefixCache(CacheManager(), first.cache.layout, "", ""))
    saved.save(first)
    other = [*TEXT[:900], *reversed(TEXT[:300])]
    for text, limit, held, unread in ((TEXT[:1021], 300, first.cache.tokens, 20), (other, 10**6, TEXT[:4], 1195)):
        window, read = reader(target, 2048)
        saved.resume(window, text[:-1])
        assert (list(window.cache.tokens), read(len(text), limit, text)) == (held, unread)


@pytest.mark.parametrize("schedule", ["chain", "tree"])
def test_a_draft_with_a_short_context_drafts_for_a_long_text(target, tmp_path, schedule):
    draft, prompt = load_model(tiny.save_model(tmp_path, tiny.llama(max_position_embeddings=64))), tiny.some_tokens(150)
    engine = Engine(target, draft, schedule=schedule, max_draft=4, threads=1)
    generation, held = engine.begin(prompt, max_tokens=150, sampling=GREEDY), []
    while not generation.step().done:
        held.append(len(running_in(engine).sequence.states[0].cache.tokens))
    assert generation.tokens == plain(target, prompt, 150).tokens
    assert generation.stats.accepted > 5 and 55 < max(held) <= 64
