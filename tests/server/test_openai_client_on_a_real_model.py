"""The official client against the real command, with a real model."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from support.scripted import GREEDY
from support.serving import HI, in_process

from tokenleap import Engine, Sampling, load_model

pytestmark = pytest.mark.slow
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

SENTENCE = "The quick brown fox jumps over the lazy dog, and the dog sleeps on."
SCHEMA = {
    "type": "object",
    "properties": {"name_of_the_city": {"enum": ["Paris", "Rome"]}, "is_a_capital": {"type": "boolean"}},
    "required": ["name_of_the_city", "is_a_capital"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}


def user(text):
    return [{"role": "user", "content": text}]


REPEAT, STORY = user(f"Repeat this sentence exactly: {SENTENCE}"), user("Tell me a story.")


@pytest.fixture(scope="module")
def server(smollm_folder):
    """A fixed schedule, so that what is drafted does not depend on the machine's load."""
    with in_process(smollm_folder, "--draft", "lookup", "--schedule", "chain", "--max-draft", 4) as server:
        yield server


@pytest.fixture(scope="module")
def model(smollm_folder):
    return load_model(smollm_folder)


@pytest.fixture(scope="module")
def alone(model):
    return Engine(model, "none", threads=1).generate


def text_of(completion):
    return completion.choices[0].message.content


def accepted(completion):
    return completion.usage.completion_tokens_details.accepted_prediction_tokens


def test_the_model_is_listed(server):
    (model,) = server.client.models.list()
    assert "SmolLM2-135M" in server.client.models.retrieve(model.id).id
    assert json.loads(server.call("/health").text) == {"status": "ok"}


@both_ways
def test_an_answer_with_its_usage(server, alone, stream):
    parts = [{"type": "text", "text": "What is the capital "}, {"type": "text", "text": "of France?"}]
    expected = alone(user("What is the capital of France?"), sampling=GREEDY)
    completion = server.chat(user(parts), temperature=0, stream=stream)
    assert "Paris" in expected.text
    assert (text_of(completion), completion.choices[0].finish_reason) == (expected.text, "stop")
    usage, stats = completion.usage, expected.stats
    assert (usage.prompt_tokens, usage.completion_tokens) == (stats.prompt_tokens, stats.generated)


@both_ways
def test_seed_penalties_and_n(server, alone, stream):
    options = {"temperature": 1.2, "top_p": 0.9, "seed": 7, "presence_penalty": -1.5, "frequency_penalty": 0.5}
    choices = server.chat(STORY, n=3, max_completion_tokens=10, stream=stream, **options).choices
    assert choices[0].message.content == alone(STORY, max_tokens=10, sampling=Sampling(**options)).text
    assert len({choice.message.content for choice in choices}) == 3
    assert [(choice.index, choice.finish_reason) for choice in choices] == [(i, "length") for i in range(3)]


@both_ways
def test_stop(server, alone, stream):
    whole = alone(STORY, max_tokens=10, sampling=GREEDY).text
    choice = server.chat(STORY, temperature=0, stop=["never", whole[9:15]], stream=stream).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole.partition(whole[9:15])[0], "stop")


@both_ways
def test_logit_bias(server, model, stream):
    (token,) = model.tokenizer.encode(" banana")
    assert text_of(server.chat(logit_bias={token: 100}, max_tokens=3, stream=stream)) == " banana" * 3


@both_ways
def test_log_probabilities_of_drafted_tokens(server, stream):
    options = {"temperature": 0, "max_tokens": 10, "logprobs": True, "top_logprobs": 2}
    undrafted = server.chat(REPEAT, extra_body={"draft": "none"}, **options)
    drafted = server.chat(REPEAT, stream=stream, **options)
    assert accepted(undrafted) == 0 < accepted(drafted)
    scores = drafted.choices[0].logprobs.content
    assert [s.model_dump() for s in scores] == [s.model_dump() for s in undrafted.choices[0].logprobs.content]
    assert bytes(byte for score in scores for byte in score.bytes).decode() == text_of(drafted)
    for score in scores:
        first, second = score.top_logprobs
        assert (first.token, first.logprob) == (score.token, score.logprob)
        assert 0 < math.exp(first.logprob) + math.exp(second.logprob) <= 1 + 1e-6  # float32


@both_ways
def test_a_schema_and_a_forced_call(server, stream):
    completion = server.chat(response_format=FORMAT, temperature=0, stream=stream)
    jsonschema.validate(json.loads(text_of(completion)), SCHEMA)
    assert accepted(completion) > 5

    tool = {"type": "function", "function": {"name": "visit", "parameters": SCHEMA}}
    choice = server.chat(tools=[tool], tool_choice=tool, seed=0, stream=stream).choices[0]
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("visit", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


@both_ways
def test_a_prediction(server, alone, stream):
    messages = user(f"Describe {'the sea' if stream else 'a forest'}.")
    expected = alone(messages, max_tokens=12, sampling=GREEDY).text
    before = server.metric("accepted_tokens_total", drafter="prediction")
    prediction = {"type": "content", "content": expected}
    completion = server.chat(messages, temperature=0, max_tokens=12, prediction=prediction, stream=stream)
    assert text_of(completion) == expected
    assert 4 <= server.metric("accepted_tokens_total", drafter="prediction") - before <= accepted(completion)


@both_ways
@pytest.mark.filterwarnings("ignore:deprecated")
def test_text_completions(server, alone, stream):
    prompts = ["One, two, three,", "def add(a, b):"]
    reply = server.client.completions.create(
        model="any", prompt=prompts, temperature=0, max_tokens=5, logprobs=1, stream=stream
    )
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    for index, prompt in enumerate(prompts):
        own = [choice for choice in choices if choice.index == index]
        expected = alone(prompt, max_tokens=5, sampling=GREEDY).text
        assert "".join(choice.text for choice in own) == expected
        placed = [pair for c in own for pair in zip(c.logprobs.tokens, c.logprobs.text_offset, strict=True)]
        assert [expected.startswith(*pair) for pair in placed] == [True] * 5


def test_eight_at_once_each_get_what_they_get_alone(server, alone):
    kinds = {
        "greedy": lambda i: {"temperature": 0},
        "seeded": lambda i: {"temperature": 0.5, "seed": i},
        "schema": lambda i: {"temperature": 0.9, "seed": i, "response_format": FORMAT},
    }
    cases = [(user(f"Copy this {i + 2} times: {SENTENCE}"), [*kinds.values()][i % 3](i)) for i in range(8)]
    for messages, options in cases[:3]:  # lookup then knows these answers, whatever their text is
        server.chat(messages, max_tokens=16, **options)
    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(lambda case: server.chat(case[0], max_tokens=16, **case[1]), cases))
    assert all(map(accepted, together[:3]))
    for (messages, options), completion in zip(cases, together, strict=True):
        schema = options.pop("response_format", None) and SCHEMA
        assert text_of(completion) == alone(messages, max_tokens=16, sampling=Sampling(**options), schema=schema).text


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.BadRequestError, match=r"9,0\d\d tokens.*8,192") as raised:
        server.chat(user("word " * 9000))
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="does not support embedding"):
        server.client.embeddings.create(model="any", input=HI[0]["content"])
