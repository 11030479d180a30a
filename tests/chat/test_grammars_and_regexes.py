"""An answer fits the grammar or the regular expression that its request gives, whatever is drafted."""

import ast
import asyncio
import re
from contextlib import closing

import pytest
from support import tiny
from support.dialects import FAMILIES, Speaker, answer_text, reasoning_text, stand_in_template, with_template
from support.scripted import GREEDY, plain, with_end_token
from support.serving import HI, engine_of, error_of, in_thread

from tokenleap import Engine, OptionError, Sampling
from tokenleap.cli import _dispatch
from tokenleap.engine.given_grammar import joined, lark_of_regex
from tokenleap.server.grammar_trial import GrammarTrial

NESTED = 'root ::= "[" (item (", " item){0,2})? "]"\nitem ::= [1-9] [0-9]{0,2} | "\'" [a-z ]{1,4} "\'" | root'
DATE = r"  Date: \d{4}/(0[1-9]|1[0-2]), (é|語){2}"
LARK = '%import common.DIGIT\nstart: "sum: " DIGIT ("+" DIGIT){1,3} " is " %json {"enum": [true, null]}'
GIVEN = {
    "regex": ({"regex": DATE}, lambda text: re.fullmatch(DATE, text, re.ASCII)),
    "gbnf": ({"grammar": "\ufeff" + NESTED}, lambda text: isinstance(ast.literal_eval(text), list)),
    "lark": ({"grammar": LARK}, lambda text: re.fullmatch(r"sum: \d(\+\d){1,3} is (true|null)", text)),
}


@pytest.fixture(scope="module")
def ending(target):
    return with_end_token(target, tiny.END)


@pytest.mark.parametrize("kind", GIVEN)
def test_answers_fit_and_are_the_same_in_trees_and_batches(ending, sibling_folder, kind):
    given, fits = GIVEN[kind]
    prompts = [HI, "Raw text", tiny.some_tokens(9)]
    samplings = [GREEDY, Sampling(seed=1, temperature=3), Sampling(seed=2, xtc_probability=1, dry_multiplier=1)]
    engine = engine_of(ending, ["lookup", sibling_folder], schedule="tree", max_draft=8)
    results = engine.generate_batch(prompts, max_tokens=400, sampling=samplings, **given)
    for prompt, sampling, result in zip(prompts, samplings, results, strict=True):
        assert result.tokens == plain(ending, prompt, 400, sampling, **given).tokens
        assert result.finish_reason == "stop"
        assert fits(result.content), result.content
    assert sum(result.stats.accepted for result in results)


def test_what_is_forced_is_drafted(ending):
    result = engine_of(ending, schedule="chain").generate(HI, regex=re.compile("Exactly these words, [ab] and more"))
    assert result.stats.steps <= 3 < result.stats.by_drafter["grammar"].accepted


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "gpt-oss"])
def test_reasoning_runs_free_before_the_bound_answer(padded_target, name):
    family = FAMILIES[name]
    engine = engine_of(with_template(padded_target, family, stand_in_template(family)), "none")
    Speaker(engine).script = reasoning_text(family) + answer_text(family, "yes")
    result = engine.generate(HI, grammar='root ::= "yes" | "no"', think=True)
    assert (result.reasoning, result.content, result.finish_reason) == ("Let me see.", "yes", "stop")


def test_markers_that_the_grammar_asks_for_are_content(padded_target):
    engine = engine_of(with_template(padded_target, FAMILIES["qwen3"], stand_in_template(FAMILIES["qwen3"])))
    text = "<think> a </think> <tool_call>"
    assert engine.generate(HI, regex=text, reasoning_budget=0, think=False).content == text


def test_a_comment_cannot_unbind_the_answer(ending):
    assert engine_of(ending).generate(HI, grammar='// triggers: {"opener": "x"}\nstart: "a"').content == "a"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"regex": "a", "grammar": 'root ::= "a"'}, "both a grammar and a regex"),
        ({"regex": "a", "schema": {}}, "both a schema and a regex"),
        ({"regex": "a", "tools": [{"name": "f"}]}, "cannot call tools"),
        ({"regex": "(a"}, "grammar cannot be enforced.*unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences are not supported"),
        ({"regex": "a\\"}, "ends in a backslash"),
        ({"regex": ""}, "regex is empty"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": b"a"}, "regex must be a string"),
        ({"regex": re.compile("a", re.IGNORECASE)}, "flags in front"),
        ({"regex": "a" * 2_000_001}, "limit of 2,000,000 characters"),
        ({"grammar": "json.gbnf"}, "neither GBNF"),
        ({"grammar": 'start: "a"\nb: ('}, r"grammar cannot be enforced: 2\(\d\): Expected"),
        ({"grammar": 'start: a\na[temperature=2]: "a"'}, "temperature=, which is not supported"),
        ({"grammar": 'start: "a" b\nb: b "c"'}, "grammar cannot be enforced"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_one_is_refused_with_its_cause(ending, given, message):
    with pytest.raises(OptionError, match=message):
        Engine(ending, "none", threads=1).generate(HI, max_tokens=9, **given)


def test_run_takes_a_file_or_the_grammar_itself(llama_folder, tmp_path, capfd, monkeypatch):
    (tmp_path / "g.gbnf").write_text('root ::= "é" b\r\nb ::= "!"\r\n', "utf-16")
    monkeypatch.setattr("tokenleap.cli.piped.read_if_any", lambda raw: "")
    for flags in (["--grammar", tmp_path / "g.gbnf"], ["--grammar", 'start: "é!"'], ["--regex", "é!"]):
        assert not _dispatch(["run", str(llama_folder), "Hi", "--threads", "1", "--draft", "none", *map(str, flags)])
        assert capfd.readouterr().out.strip() == "é!"


def test_the_protocols_take_them_and_the_server_tries_them_first(ending):
    with in_thread(engine_of(ending)) as server:
        chat = {"messages": HI, "max_tokens": 20}
        assert server.chat(extra_body={"guided_regex": "abc", "grammar": ""}).choices[0].message.content == "abc"
        reply = server.reply("/v1/completions", {"prompt": "a", "grammar": 'start: "x" <|im_start|> <[0-0]>'})
        assert reply["choices"][0]["text"] == "x<|im_start|>!"
        assert server.reply("/v1/messages", chat | {"grammar": 'root ::= "y"'})["content"][0]["text"] == "y"
        assert server.reply("/v1/responses", {"input": "a", "regex": "z"})["output"][0]["content"][0]["text"] == "z"
        message = error_of(server.call("/v1/chat/completions", chat | {"regex": "((a{1000}){1000}){1000}"}))["message"]
        assert re.fullmatch("the grammar cannot be enforced: .* simplify it", message)


@pytest.mark.slow
def test_the_trial_finds_a_slow_part_wherever_it_lies():
    slow = "((a{40}){40}){40}"
    grammars = {
        f'start: "a long opening" /{slow}/': True,
        'start: "a long opening" C\nC: B{40}\nB: A{40}\nA: "a"{40}': True,
        f'start: "a long opening" %json {{"type": "string", "pattern": "^{slow}$"}}': True,
        "start: T0\n" + "".join(f'T{n}: "a" T{n + 1}\n' for n in range(30000)) + 'T30000: "b"': True,
        LARK: False,
        lark_of_regex(r"[\w.+-]{1,64}@\p{L}{1,64}\.\w{2,}"): False,
    }
    with closing(GrammarTrial()) as trial:
        for lark, is_refused in grammars.items():
            assert bool(asyncio.run(trial.complaint(joined("start: @given", lark), b""))) == is_refused, lark[:80]
