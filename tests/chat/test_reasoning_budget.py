"""Reasoning ends when its budget is spent, and nothing else about the answer changes."""

import json

import pytest
from support import tiny
from support.dialects import FAMILIES, Speaker, answer_text, reasoning_text, stand_in_template, with_template
from support.scripted import plain
from support.serving import HI, engine_of, in_thread

from tokenleap import OptionError, Sampling

THINKERS = ["qwen3", "qwen3.5", "glm4.6", "gemma4", "ministral", "gpt-oss"]
DIGITS = "0123456789" * 3


def model_of(target, name, added=()):
    return with_template(target, FAMILIES[name], stand_in_template(FAMILIES[name]), added)


def saying(target, name, script):
    engine = engine_of(model_of(target, name), "none")
    Speaker(engine).script = script
    return engine


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("budget", [pytest.param(0, marks=pytest.mark.slow), 12])
def test_each_familys_reasoning_is_closed_and_its_answer_follows(padded_target, name, budget):
    family = FAMILIES[name]
    script = family.thought.format(DIGITS).removeprefix(family.opening)
    result = saying(padded_target, name, script).generate(HI, think=True, reasoning_budget=budget, regex="done")
    line_end = name in ("qwen3", "gemma4")  # It follows the opener, and is the first token of the reasoning.
    assert (result.reasoning, result.content) == (DIGITS[: max(budget - line_end, 0)], "done")


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_that_ends_in_time_is_left_alone_as_are_tags_in_the_answer(padded_target, name):
    family = FAMILIES[name]
    script = reasoning_text(family) + answer_text(family, f"The tag <think> opens it. {DIGITS}")
    assert saying(padded_target, name, script).generate(HI, think=True, reasoning_budget=15).text == script


@pytest.mark.parametrize(
    ("script", "budget", "start"),
    [
        ("語語語", 4, "語語\n</think>"),
        ("12</think>3", 4, "12</think>3"),
        ("<" * 30, 1, "<" * 9 + "\n</think>"),
        ("12</think>\n<think>34567", 10, "12</think>\n<think>34\n</think>"),
    ],
    ids=["a character", "a closer", "no closer", "reasoning again"],
)
def test_the_cut_waits_for_what_has_been_begun(padded_target, script, budget, start):
    engine = saying(padded_target, "qwen3.5", script)
    assert engine.generate(HI, reasoning_budget=budget, max_tokens=40).text.startswith(start)


@pytest.mark.parametrize("added", [(), ("<think>", "</think>")], ids=["spelt", "tokens"])
@pytest.mark.parametrize("bound", [{}, {"schema": {"enum": ["a", "b"]}}], ids=["free", "schema"])
def test_drafts_trees_and_batches_change_nothing(padded_target, added, bound):
    model = model_of(padded_target, "qwen3.5", added)
    prompts = [[{"role": "user", "content": text}] for text in ("a", "bb", "ccc")]
    sampling, given = Sampling(seed=1, typical_p=0.9), {"reasoning_budget": 9, **bound}
    engine = engine_of(model, ["lookup", model], schedule="tree", max_draft=12)
    for prompt, result in zip(
        prompts, engine.generate_batch(prompts, max_tokens=30, sampling=sampling, **given), strict=True
    ):
        assert result.tokens == plain(model, prompt, 30, sampling, **given).tokens
        assert result.tokens[:9] == plain(model, prompt, 9, sampling, think=True, **bound).tokens
        assert "\n</think>" in model.tokenizer.decode(result.tokens[9:22])
        assert result.stats.accepted
        assert not bound or json.loads(result.content) in ("a", "b")


def test_the_closing_tokens_are_drafted(padded_target):
    engine = engine_of(model_of(padded_target, "qwen3.5"), schedule="chain")
    result = engine.generate(HI, reasoning_budget=0, max_tokens=7)
    assert (result.text, result.stats.steps) == ("\n</think>", 1)


def test_raw_text_that_opens_reasoning_has_a_budget_too(padded_target):
    result = saying(padded_target, "qwen3", DIGITS).generate("Hi <think>", reasoning_budget=3, max_tokens=10)
    assert result.text == "012\n</think>"


def test_a_model_that_does_not_reason_is_unaffected(target):
    assert plain(target, HI, 9, reasoning_budget=0).tokens == plain(target, HI, 9).tokens
    with pytest.raises(OptionError, match="reasoning_budget must be a whole number"):
        plain(target, tiny.some_tokens(3), 9, reasoning_budget=-1)


def test_each_protocol_has_its_own_field(padded_target):
    chat = {"messages": HI, "max_tokens": 40}
    with in_thread(saying(padded_target, "qwen3.5", DIGITS), strict=True) as server:
        for field, count in (
            ({"reasoning_budget": 3}, 3),
            ({"reasoning": {"max_tokens": 4}}, 4),
            ({"thinking_token_budget": 5}, 5),
            ({"reasoning_budget_tokens": -1}, 30),
        ):
            message = server.reply("/v1/chat/completions", chat | field)["choices"][0]["message"]
            assert message["reasoning_content"] == DIGITS[:count]
        reply = server.reply("/v1/messages", chat | {"thinking": {"type": "enabled", "budget_tokens": 6}})
        assert reply["content"][0]["thinking"] == DIGITS[:6]
        reply = server.reply("/v1/responses", {"input": "Hi", "reasoning": {"max_tokens": 7}})
        assert reply["output"][0]["content"][0]["text"] == DIGITS[:7]
