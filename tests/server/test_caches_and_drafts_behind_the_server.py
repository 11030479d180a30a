"""Reused prefixes and drafters that read the target's states change no answer of the server."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support import families, tiny
from support.block_drafts import Naive
from support.heads import Head
from support.scripted import plain
from support.serving import CHAT, HI, TOOL, engine_of, in_thread

from tokenleap import load_model
from tokenleap.checkpoints.chat_template import ChatTemplate


def second_turn(server, opening):
    """The usage of a conversation's two turns, between which another client is served."""
    messages = [{"role": "user", "content": opening}]
    options = {"temperature": 0, "max_tokens": 8, "logit_bias": {ord("x") - 33: 100}}
    first = server.chat(messages, **options)
    server.chat(max_tokens=2)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *HI]
    return first.usage, server.chat(messages, temperature=0, max_tokens=8), messages


@pytest.mark.parametrize("isolate", [False, True])
def test_the_second_turn_of_a_long_conversation_reads_only_what_is_new(long_folder, isolate):
    target = load_model(long_folder)
    engine = engine_of(target, "none")
    rows, run = [], engine._core._loop._runner.run
    engine._core._loop._runner.run = lambda sequences: (
        rows.extend(t for each in sequences for t in each.tokens) or run(sequences)
    )
    with in_thread(engine, isolate=isolate, single_user=not isolate) as server:
        first, second, messages = second_turn(server, "z" * 2000)
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert cached == (0 if isolate else first.total_tokens - 1)
    assert rows.count(ord("z") - 33) // 2000 == 1 + isolate
    assert second.choices[0].message.content == plain(target, messages, 8).text


def test_a_thinking_template_does_not_defeat_a_hybrid_models_cache(tmp_path):
    target = load_model(tiny.save_model(tmp_path, families.reference("qwen3_5")))
    source = tiny.TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    target = replace(target, template=ChatTemplate(source, target.tokenizer, {}))
    with in_thread(engine_of(target), single_user=True) as server:
        _, second, messages = second_turn(server, "z" * 600)
    history = target.template.encode(messages[:1], add_generation_prompt=False)
    assert second.usage.prompt_tokens_details.cached_tokens == len(history)
    assert second.choices[0].message.reasoning_content == plain(target, messages, 8).text.strip()


@pytest.mark.parametrize("kind", ["block", "mtp"])
def test_drafters_that_read_the_targets_states_serve_every_kind_of_request_at_once(llama_folder, tmp_path, kind):
    if kind == "block":
        naive = Naive(anchor_predicts=True, markov="rnn", reduced=True)
        target, draft = load_model(llama_folder), naive.save(tmp_path, naive.deepspec())
    else:
        target, draft = load_model(Head(families.reference("qwen3_5")).save_inside(tmp_path)), "mtp"
    extras = [{}, {"draft": "none"}, {"response_format": {"type": "json_object"}}, {"logit_bias": {"263": 3}, "n": 2}]
    extras += [
        {"tools": [TOOL], "tool_choice": "required", "max_tokens": 30},
        {"frequency_penalty": 1, "logprobs": True},
    ]

    def answers(server, clients):
        def ask(seed):
            reply = server.call(CHAT, {"messages": HI, "max_tokens": 12, "seed": seed} | extras[seed % len(extras)])
            return json.loads(reply.text)["choices"]

        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(ask, range(12)))

    with in_thread(engine_of(target, draft, schedule="tree", max_draft=5), parallel=4) as server:
        together = answers(server, 6)
        assert server.metric("drafted_tokens_total") - server.metric("drafted_tokens_total", drafter="grammar") > 100
        assert server.metric("cached_tokens_total") > 0
    with in_thread(engine_of(target, "none"), isolate=True) as server:
        assert together == answers(server, 1)
