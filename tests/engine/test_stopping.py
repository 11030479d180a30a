"""Where an answer ends, and what is streamed on the way, when tokens arrive several at a time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.scripted import GREEDY, Scripted, make_it_say, plain, with_end_token

from tokenleap import Engine
from tokenleap.engine.text_stream import TextStream

PROMPT = tiny.some_tokens(9)
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def saying(target, answer, run=5, **options):
    """The steps of an answer that is drafted perfectly, `run` proposals at a time."""
    engine = make_it_say(Engine(target, Scripted(PROMPT + answer), schedule="chain", max_draft=run), answer)
    generation = engine.begin(PROMPT, max_tokens=len(answer), sampling=GREEDY, **options)
    return list(generation), generation


def spell(target, text):
    return [token for char in text for token in target.tokenizer.encode(char)]


@pytest.mark.parametrize("offset", range(14))
def test_nothing_follows_an_end_token_inside_a_run(target, offset):
    answer = spell(target, LETTERS)
    steps, generation = saying(with_end_token(target, answer[offset]), answer)
    assert "".join(step.text for step in steps) == LETTERS[:offset]
    assert [token for step in steps for token in step.tokens] == answer[:offset]
    assert (generation.finish_reason, generation.stats.generated) == ("stop", offset)
    assert generation.stats.accepted == sum(index % 6 != 0 for index in range(offset))


@pytest.mark.parametrize("offset", range(14))
@pytest.mark.parametrize("length", [1, 3, 8])
def test_nothing_follows_a_stop_string_inside_or_across_runs(target, offset, length):
    answer = spell(target, LETTERS)
    steps, generation = saying(target, answer, stop=["ab!", LETTERS[offset : offset + length]])
    assert "".join(step.text for step in steps) == generation.text == LETTERS[:offset]
    assert generation.tokens == answer[: offset + length]
    assert (generation.finish_reason, generation.stats.generated) == ("stop", offset + length)


def test_text_held_for_a_stop_string_comes_out_at_the_end(target):
    steps, generation = saying(target, spell(target, "one two"), run=1, stop="two!")
    assert [step.text for step in steps] == ["o", "ne", " ", "two"]
    assert generation.finish_reason == "length"


@pytest.mark.parametrize("max_tokens", range(1, 21))
def test_a_perfect_drafter_gives_no_more_than_was_asked(target, max_tokens):
    expected = plain(target, PROMPT, 40).tokens
    engine = Engine(target, Scripted(PROMPT + expected), schedule="chain", max_draft=7)
    result = engine.generate(PROMPT, max_tokens=max_tokens, sampling=GREEDY)
    assert (result.tokens, result.finish_reason) == (expected[:max_tokens], "length")


@pytest.mark.parametrize("context", [10, 11, 63, 64, 65])
def test_the_end_of_the_context_is_a_length_stop(target, sibling_folder, context):
    engine = Engine(target, ["lookup", sibling_folder], schedule="tree", context=context)
    result = engine.generate(PROMPT, sampling=GREEDY)
    assert (result.tokens, result.finish_reason) == (plain(target, PROMPT, context - 9).tokens, "length")


@pytest.mark.parametrize("run", range(5))
def test_characters_are_streamed_whole(target, run):
    text = "a🙂日本é👩‍👩‍👧z"
    steps, _ = saying(target, spell(target, text), run)
    assert "".join(step.text for step in steps) == text


@given(
    st.lists(st.sampled_from([b"a", b"b", b"ab", b"\xc3", b"\xa9", b"\xf0\x9f", b""])),
    st.text("abé", min_size=1, max_size=4),
)
def test_the_stream_equals_decoding_everything_and_cutting(pieces, stop):
    stream, shown = TextStream([stop]), ""
    for index, piece in enumerate(pieces, 1):
        shown += "".join(span.text for span in stream.push(piece, last=index == len(pieces)))
        if stream.stopped_at:
            break
    assert shown == b"".join(pieces).decode(errors="replace").split(stop)[0]
