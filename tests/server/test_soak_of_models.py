"""Clients switch among four models under a budget that holds two. With -s it prints what it measured.

TOKENLEAP_SOAK_MODELS names four real ones of about one size, and TOKENLEAP_SOAK sets the number of requests.
"""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from support import tiny
from support.serving import CHAT, in_process, wait_until

from tokenleap import Engine, Sampling
from tokenleap.checkpoints.checkpoint import open_checkpoint
from tokenleap.engine.options import Options
from tokenleap.server.models.footprint import footprint_of, total

pytestmark = pytest.mark.slow

QUESTIONS = ["Name a river.", "Count to ten. " * 6, "Why is the sky blue?"]
NUM_TOKENS, NUM_CLIENTS = 8, 4


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    if named := os.environ.get("TOKENLEAP_SOAK_MODELS"):
        return named.split()
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2, "num_attention_heads": 16}
    root, model = tmp_path_factory.mktemp("soak"), tiny.llama(**sizes)
    return [str(tiny.save_model(root / name, tiny.perturbed(model, 0.5))) for name in "abcd"]


def test_every_answer_is_the_models_own_and_memory_returns(models):
    checkpoints, alone = [*map(open_checkpoint, models)], {}
    for source, checkpoint in zip(models, checkpoints, strict=True):
        engine = Engine.load(source, "none", threads=1)
        for seed, question in enumerate(QUESTIONS):
            sampling = Sampling(**vars(engine.sampling) | {"seed": seed})
            result = engine.generate([{"role": "user", "content": question}], max_tokens=NUM_TOKENS, sampling=sampling)
            alone[checkpoint.name, seed] = result.text
    assert len(set(alone.values())) > len(QUESTIONS)
    footprints = sorted((footprint_of(each, "q8_0", Options()) for each in checkpoints), key=lambda each: total([each]))
    two, smallest = total(footprints[-2:]), total(footprints[:1])
    budget = 1.25 * two
    assert 0.9 * budget < total(footprints[:3])

    def client(number):
        rng = random.Random(number)
        for _ in range(int(os.environ.get("TOKENLEAP_SOAK", "60")) // NUM_CLIENTS):
            name, seed = rng.choice([*alone])
            body = {"model": name, "messages": [{"role": "user", "content": QUESTIONS[seed]}]}
            options = {"seed": seed, "max_tokens": NUM_TOKENS}
            if (way := rng.random()) < 0.15:  # It leaves while its model loads, or while it is answered.
                with closing(server.send(CHAT, body | options)):
                    time.sleep(rng.random() / 10)
            elif way < 0.6:
                assert server.reply(CHAT, body | options)["choices"][0]["message"]["content"] == alone[name, seed]
            else:
                lines = server.lines("/api/chat", body | {"options": options} | rng.choice([{}, {}, {"keep_alive": 0}]))
                assert "".join(each["message"]["content"] for each in lines) == alone[name, seed]
            assert len(server.loaded()) <= 2
            sizes.append(memory())

    def memory():
        return psutil.Process(server.process.pid).memory_info().rss

    def with_none_loaded():
        wait_until(lambda: server.metric("requests_awaiting_a_model"), 0)
        for checkpoint in checkpoints:
            server.reply("/api/generate", {"model": checkpoint.name, "keep_alive": 0})
        wait_until(lambda: server.metric("weights_bytes"), 0)
        return memory()

    with in_process(*models, "--memory-gb", budget / 1e9) as server, ThreadPoolExecutor(NUM_CLIENTS) as clients:
        at_start, sizes = memory(), []
        server.reply(
            CHAT, {"model": checkpoints[0].name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        )
        before = with_none_loaded()  # The first load also imports modules.
        list(clients.map(client, range(NUM_CLIENTS)))
        after, num_loads = with_none_loaded(), sum(line.startswith("loaded ") for line in server.log)
        assert [line for line in server.log if "Traceback" in line or " 500 " in line] == []
    figures = {"budget": budget, "at the start": at_start, "before": before, "peak": max(sizes), "after": after}
    print(f"\n{len(sizes)} requests, {num_loads} loads; MB:", {name: round(n / 1e6) for name, n in figures.items()})
    assert num_loads > len(sizes) / 10
    assert before + 0.5 * two < max(sizes) < before + 1.25 * budget
    assert after < before + smallest / 2
