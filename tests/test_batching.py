"""Requests that share passes, and the sequences that they leave behind."""

import math

import psutil
import pytest
from support import tiny
from support.scripted import GREEDY, on_a_steady_clock, plain

from tokenleap import Engine, OptionError, PromptError, Sampling
from tokenleap.engine.batch import Batch
from tokenleap.engine.engine import parts_of
from tokenleap.engine.prefix_cache.pool import PrefixCache
from tokenleap.models.runner import ModelRunner, SequenceInput

PROMPTS = [tiny.some_tokens(length, seed=length) for length in (3, 150, 20, 64, 65, 7, 31)]
BYTES_A_TOKEN = 3 * 2 * 2 * 16 * 2  # layers, keys and values, heads, their size, half precision


class Bench:
    """A batch, driven by hand."""

    def __init__(self, engine, parallel=4, slots=8, budget=math.inf, **options):
        self.processor, self.loop = parts_of(engine)
        self.pool = PrefixCache(self.loop, slots, budget)
        self.batch = Batch(self.loop, self.pool, parallel, **options)

    def add(self, prompt, max_tokens=8, **options):
        request = self.processor.request(self.processor.encode(prompt), max_tokens, GREEDY, None, **options)
        self.batch.waiting.append(request)
        return request

    def finish(self):
        while self.batch:
            self.batch.step()

    def run(self, prompt, max_tokens=8):
        request = self.add(prompt, max_tokens)
        self.finish()
        return request


def answer_of(request):
    return request.token_ids[request.stats.prompt_tokens :]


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


def test_several_conversations_keep_their_prefixes(target):
    bench = Bench(Engine(target, "none", threads=1))
    firsts = [bench.run(prompt) for prompt in PROMPTS[1:5]]
    for first in firsts:
        second = bench.run([*first.token_ids, 1, 2, 3])
        assert second.stats.cached_tokens == len(first.token_ids) - 1
        assert answer_of(second) == plain(target, [*first.token_ids, 1, 2, 3], 8).tokens


def test_a_shared_opening_does_not_cost_another_conversation_its_cache(target):
    bench = Bench(Engine(target, "none", threads=1))
    first = bench.run(PROMPTS[1])
    bench.run(PROMPTS[1][:12] + PROMPTS[2])
    assert bench.run([*first.token_ids, 1]).stats.cached_tokens == len(first.token_ids) - 1


def test_the_least_recently_used_prefix_leaves_a_full_cache(target):
    bench = Bench(Engine(target, "none", threads=1), budget=110 * BYTES_A_TOKEN)
    a, b, c = (tiny.some_tokens(50, seed) for seed in range(3))
    cached = [bench.run(prompt, 1).stats.cached_tokens for prompt in (a, b, a, c, a, b, PROMPTS[1], b)]
    assert cached == [0, 0, 49, 0, 49, 0, 0, 49]
    assert bench.pool.idle_bytes == 100 * BYTES_A_TOKEN


def test_a_sequence_with_a_short_text_touches_no_huge_page(target):
    runtime, specs = target.backend.runtime(1), target.network.cache_specs
    runner, before = ModelRunner(target.network, runtime), psutil.Process().memory_info().rss
    caches = [runtime.new_cache(specs, 1 << 16, 64) for _ in range(20)]
    runner.run([SequenceInput.chain(cache, [1, 2, 3]) for cache in caches])
    assert psutil.Process().memory_info().rss - before < 20e6  # a huge page for each layer would be 126 MB


def test_a_drafters_state_counts_against_the_budget(target, sibling_folder):
    bench = Bench(Engine(target, sibling_folder, threads=1))
    bench.run(PROMPTS[1], 1)
    assert bench.pool.idle_bytes == 2 * 150 * BYTES_A_TOKEN


def test_a_drafters_state_stays_with_the_prefix(target, sibling_folder):
    bench = Bench(Engine(target, sibling_folder, schedule="tree", max_draft=6, threads=1))
    cold = bench.run(PROMPTS[1], 40)
    bench.run(PROMPTS[3], 40)
    warm = bench.run(PROMPTS[1], 40)
    assert (cold.stats.cached_tokens, warm.stats.cached_tokens) == (0, 149)
    assert (warm.token_ids, warm.stats.drafted, warm.stats.accepted) == (
        cold.token_ids,
        cold.stats.drafted,
        cold.stats.accepted,
    )


@pytest.mark.parametrize("isolate", [False, True])
def test_isolated_requests_leave_no_trace(target, isolate):
    bench = Bench(Engine(target, "lookup", schedule="chain", threads=1), isolate=isolate)
    first, second = (bench.run(PROMPTS[2], 40).stats for _ in range(2))
    assert (second.cached_tokens == 0, second.steps == first.steps) == (isolate, isolate)


@pytest.mark.parametrize("stage", ["admit", "draft", "pass", "pick"])
def test_a_failing_request_takes_no_other_down(target, sibling_folder, stage):
    bench = Bench(Engine(target, sibling_folder, schedule="tree", max_draft=4, threads=1))
    requests = [bench.add(prompt, 20) for prompt in PROMPTS[:5]]
    doomed, loop = requests[2], bench.loop
    owner, name, involves = {
        "admit": (loop, "admit", lambda request, sequence: request is doomed),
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
    assert bench.pool.num_busy == 0
