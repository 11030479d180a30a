"""Requests that share passes."""

import math

import pytest
from support import tiny
from support.batches import Bench, answer_of
from support.scripted import GREEDY, on_a_steady_clock, plain

from tokenleap import Engine, OptionError, PromptError, Sampling

PROMPTS = [tiny.some_tokens(length, seed=length) for length in (3, 150, 20, 64, 65, 7, 31)]


@pytest.mark.parametrize("schedule", ["auto", "chain", "tree"])
@pytest.mark.parametrize("parallel", [1, 3, 8])
def test_a_batch_gives_what_each_prompt_gives_alone(target, sibling_folder, schedule, parallel):
    samplings = [Sampling(seed=i, presence_penalty=i % 3) if i % 2 else GREEDY for i in range(len(PROMPTS))]
    engine = Engine(target, ["lookup", sibling_folder], schedule=schedule, max_draft=5, batch=24, threads=1)
    results = on_a_steady_clock(engine).generate_batch(PROMPTS, max_tokens=24, sampling=samplings, parallel=parallel)
    expected = [plain(target, prompt, 24, sampling) for prompt, sampling in zip(PROMPTS, samplings, strict=True)]
    assert [(r.tokens, r.text, r.finish_reason) for r in results] == [(r.tokens, r.text, "length") for r in expected]
    accepted = [result.stats.accepted for result in results]
    assert sum(map(bool, accepted)) >= (4 if schedule == "auto" else 7)  # auto may give up on a hard request


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ("text", {}, PromptError, "list of prompts"),
        (["a", ""], {}, PromptError, "empty"),
        (["a", "b"], {"sampling": [GREEDY]}, OptionError, "1 entries for 2"),
        (["a"], {"parallel": 0}, OptionError, "parallel"),
    ],
)
def test_a_bad_batch_is_named(target, prompts, options, error, message):
    engine = Engine(target, threads=1)
    with pytest.raises(error, match=message):
        engine.generate_batch(prompts, **options)
    assert engine.generate_batch([]) == []


def test_a_long_prompt_is_read_in_chunks_while_others_decode(target):
    bench = Bench(Engine(target, "none", batch=16, threads=1))
    short = bench.add(PROMPTS[0], 50)
    bench.batch.step()
    long = bench.add(PROMPTS[1])
    while not long.decoding:
        bench.batch.step()
    assert short.stats.generated == 1 + math.ceil(150 / 16)


def test_short_prompts_go_first_and_cannot_starve_a_long_one(target):
    bench = Bench(Engine(target, "none", threads=1))
    long, shorts = bench.add(tiny.some_tokens(400), 1), []
    for _ in range(2 * math.ceil(400 / 64)):
        while len(bench.batch) < 4:
            shorts.append(bench.add(tiny.some_tokens(100, seed=1 + len(shorts)), 1))
        bench.batch.step()
        assert shorts[0].over or not long.over
    assert long.over


@pytest.mark.parametrize("stage", ["admit", "draft", "pass", "pick"])
def test_a_failing_request_takes_no_other_down(target, sibling_folder, stage):
    bench = Bench(Engine(target, sibling_folder, schedule="tree", max_draft=4, threads=1))
    requests = [bench.add(prompt, 20) for prompt in PROMPTS[:5]]
    doomed, loop = requests[2], bench.loop
    owner, name, involves = {
        "admit": (loop, "admit", lambda request: request is doomed),
        "draft": (
            loop.drafters[0],
            "propose",
            lambda trees, states: any(j.token_ids is doomed.token_ids for j in trees),
        ),
        "pass": (loop._runner, "run", lambda sequences: any(f.cache.tokens[:20] == PROMPTS[2] for f in sequences)),
        "pick": (loop, "_pick", lambda logits, row, request: request is doomed and request.stats.generated == 5),
    }[stage]
    works = getattr(owner, name)
    setattr(owner, name, lambda *arguments: 1 / 0 if involves(*arguments) else works(*arguments))
    bench.finish()
    assert isinstance(doomed.error, ZeroDivisionError)
    for request, prompt in zip(requests, PROMPTS, strict=False):
        assert request is doomed or answer_of(request) == plain(target, prompt, 20).tokens
    assert bench.budget.in_use == 0
