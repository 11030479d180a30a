"""/completion, /props and /apply-template, against the Python API."""

import pytest
from support import tiny
from support.dialects import TOOLS
from support.scripted import plain, with_end_token
from support.serving import HI, engine_of, error_of, in_pool, in_thread

from tokenleap import Sampling

COMPLETION = "/completion"
GREEDY = {"temperature": 0, "n_predict": 10}


@pytest.fixture(scope="module")
def server(target):
    with in_thread(engine_of(target, context=900), alias="mine", sampling={"top_k": 7}) as server:
        yield server


def test_a_completion_is_the_engines_whole_or_streamed(server, target):
    body = {"prompt": "Once", "n_predict": 20, "seed": 3, "temperature": 1.2, "n_probs": 3, "return_tokens": True}
    expected = plain(target, "Once", 20, Sampling(temperature=1.2, top_k=7, seed=3), logprobs=3)
    whole, (*pieces, last) = server.reply(COMPLETION, body), [data for _, data in server.events(COMPLETION, body)]
    assert whole["content"] == "".join(each["content"] for each in pieces) == expected.text
    assert whole["tokens"] == [token for each in pieces for token in each["tokens"]] == expected.tokens
    scores = whole["completion_probabilities"]
    assert scores == [score for each in pieces for score in each["completion_probabilities"]]
    assert [(each["id"], each["logprob"]) for each in scores] == [
        (each.token, each.logprob) for each in expected.logprobs
    ]
    for end in (whole, last):
        assert (end["stop"], end["stop_type"], end["truncated"], end["model"]) == (True, "limit", False, "mine")
        assert (end["tokens_evaluated"], end["timings"]["predicted_n"], end["prompt"]) == (4, 20, "Once")
    assert not any(each["stop"] for each in pieces)


def test_prompts_may_mix_text_and_tokens_and_several_give_a_list(server, target):
    once, upon = (plain(target, text, 10).text for text in ("Once", "Upon"))
    o, n, *_ = tokens = target.tokenizer.encode("Once")
    for prompt in (tokens, [o, n, "ce"], ["O", n, "ce"], {"prompt_string": "Once"}, ["Once"]):
        assert server.reply(COMPLETION, GREEDY | {"prompt": prompt})["content"] == once
    several = server.reply(COMPLETION, GREEDY | {"prompt": ["Upon", [o, "nce"]], "n_cmpl": 2})
    assert [(each["index"], each["content"]) for each in several] == [*enumerate([upon, upon, once, once])]
    for prompt in (None, [], 1.5, [[[1]]], {"prompt_string": "a", "multimodal_data": ["AA=="]}, [tiny.VOCAB]):
        error_of(server.call(COMPLETION, {"prompt": prompt}))
    overflow = server.call(COMPLETION, {"prompt": "x" * 900})
    assert '"type": "exceed_context_size_error"' in overflow.text


def test_its_own_fields(server, target):
    schema, chosen = {"enum": ["yes", "no"]}, ["content", "generation_settings/n_predict", "absent/field"]
    reply = server.reply(COMPLETION, GREEDY | {"prompt": "Once", "json_schema": schema, "response_fields": chosen})
    assert reply == {"content": plain(target, "Once", 10, schema=schema).text, chosen[1]: 10}
    random = [server.reply(COMPLETION, {"prompt": "a", "n_predict": 0, "seed": 2**32 - 1}) for _ in range(3)]
    assert len({each["generation_settings"]["seed"] for each in random}) > 1
    with in_thread(engine_of(with_end_token(target, plain(target, "Once", 10).tokens[3]))) as ending:
        replies = [ending.reply(COMPLETION, GREEDY | {"prompt": "Once", "ignore_eos": ban}) for ban in (False, True)]
    assert [each["stop_type"] for each in replies] == ["eos", "limit"]


def test_apply_template_gives_the_prompt_that_a_chat_would_get(server, target):
    prompt = server.reply("/apply-template", {"messages": HI})["prompt"]
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert server.reply(COMPLETION, GREEDY | {"prompt": prompt})["content"] == plain(target, HI, 10).text
    roomy = engine_of(target).encode(HI, tools=TOOLS[1:])
    assert server.reply("/apply-template", {"messages": HI, "tools": TOOLS[1:]}) == {
        "prompt": target.tokenizer.decode(roomy)
    }


def test_props_describe_the_model_as_it_is_served(server, llama_folder, sibling_folder):
    props = server.reply("/props")
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["top_k"], props["total_slots"]) == (900, 7, 8)
    assert (props["chat_template"], props["model_path"]) == (tiny.TEMPLATE, "mine")
    with in_pool(llama_folder, sibling_folder) as several:
        assert several.reply("/props?model=sibling")["default_generation_settings"]["n_ctx"] == 1024
        assert [several.call(path).status for path in ("/props", "/props?model=other")] == [400, 404]
        assert several.loaded() == set()
