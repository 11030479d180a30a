"""Responses and Messages, through their SDKs and against those SDKs' own types."""

import json
import os
from contextlib import contextmanager

import anthropic
import openai
import pytest
from pydantic import TypeAdapter
from support import agents
from support.batches import on_each_job
from support.dialects import FAMILIES, SMOLLM3_LIKE, Speaker, reasoning_text, with_template
from support.replicas import PROTOCOLS, asking
from support.scripted import plain
from support.serving import CHAT, HI, MESSAGES, RESPONSES, in_process, in_thread

from tokenleap import Engine, Sampling
from tokenleap.server.store import ResponseStore

HERMES = FAMILIES["qwen3"]
CALL = HERMES.call("get_weather", {"city": "Paris"})
FUNCTION = {"type": "function", "name": "get_weather", "parameters": agents.PARAMETERS}
TOOL = {"name": "get_weather", "input_schema": agents.PARAMETERS}
every_loop = pytest.mark.parametrize("loop", agents.LOOPS, ids=lambda loop: loop.__name__)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@contextmanager
def scripted(padded_target, **options):
    """A server with SmolLM3's traits. Its `script` gets the prompt and gives the answer, and `prompts` lists them."""
    target = with_template(padded_target, HERMES, SMOLLM3_LIKE)
    engine = Engine(target, "lookup", schedule="chain", threads=1, batch=512)
    speaker = Speaker(engine)
    with in_thread(engine, **options) as server:
        server.prompts, server.script = [], lambda prompt: f"One moment.{CALL}"

        def scripting(requests):
            server.prompts.append(prompt := target.tokenizer.decode(requests[0].tokens))
            speaker.script = reasoning_text(HERMES) * prompt.endswith("assistant\n") + server.script(prompt)

        on_each_job(server.core, scripting)
        yield server


@pytest.fixture
def server(padded_target):
    with scripted(padded_target, single_user=True) as server:
        yield server


@pytest.mark.slow
@every_loop
@both_ways
def test_a_tool_loop(padded_target, loop, stream):
    with scripted(padded_target, api_key="k") as server:
        server.script, calls = lambda prompt: "It sleets." if "17 degrees" in prompt else CALL, []
        assert (loop(server.url, agents.weather_tool(calls), stream), calls) == ("It sleets.", ["Paris"])
    assert f"{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\nSleet" in server.prompts[1]
    assert server.prompts[1].endswith("</think>\n")  # with tools, this family reasons only if it is asked to


@pytest.fixture(scope="module")
def real_server():
    if not (model := os.environ.get("TOKENLEAP_AGENT_MODEL")):
        pytest.skip("set TOKENLEAP_AGENT_MODEL to a model that can call tools, such as HuggingFaceTB/SmolLM3-3B")
    with in_process(model, "--quant", "q4_0", "--threads", 2, "--seed", 0) as server:
        yield server


@every_loop
@both_ways
def test_a_tool_loop_with_a_real_model(real_server, loop, stream):
    calls = []
    assert "17" in loop(real_server.url, agents.weather_tool(calls), stream)
    assert calls[0] == "Paris"


def test_one_conversation_gives_the_same_tokens_in_every_protocol(target, sibling_folder):
    turns = [*HI, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "Again"}]
    system, options = [{"role": "system", "content": "Be brief."}], {"max_tokens": 40, "seed": 3}
    expected = plain(target, system + turns, 40, Sampling(seed=3))
    with in_thread(Engine(target, sibling_folder, schedule="tree", max_draft=4, threads=1), single_user=True) as server:
        for path, body, text_of in (
            (CHAT, {"messages": system + turns}, lambda reply: reply["choices"][0]["message"]["content"]),
            (
                RESPONSES,
                {"instructions": "Be brief.", "input": turns},
                lambda reply: reply["output"][0]["content"][0]["text"],
            ),
            (MESSAGES, {"system": "Be brief.", "messages": turns}, lambda reply: reply["content"][0]["text"]),
        ):
            accepted = server.metric("accepted_tokens_total")
            assert text_of(reply := server.reply(path, body | options)) == expected.text
            assert server.metric("accepted_tokens_total") > accepted + 5
        count = server.reply(f"{MESSAGES}/count_tokens", body)["input_tokens"]
    assert (count, reply["usage"]["input_tokens"]) == (expected.stats.prompt_tokens, 1)
    assert reply["usage"]["cache_read_input_tokens"] == count - 1


def steps_of(events):
    """The events' names, with runs of one name as one."""
    names = [name for name, _ in events]
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def test_a_streamed_response_has_its_events_in_order(server):
    body = {"input": "Hi", "tools": [FUNCTION], "temperature": 0, "reasoning": {"effort": "low"}}
    events = server.events(RESPONSES, body)
    typed = [TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(data) for _, data in events]
    assert [(event.type, event.sequence_number) for event in typed] == [(name, i) for i, (name, _) in enumerate(events)]

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    order = ["created", "in_progress", *text("reasoning_text"), *text("output_text"), *call, "completed"]
    assert steps_of(events) == [f"response.{name}" for name in order]
    whole = openai.types.responses.Response.model_validate(server.reply(RESPONSES, body))
    for response in (typed[-1].response, whole):
        reasoning, _, called = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Let me see.", "One moment.")
        assert (called.name, json.loads(called.arguments)) == ("get_weather", {"city": "Paris"})
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    assert [event.item for event in typed if event.type.endswith("item.done")] == typed[-1].response.output
    assert whole.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens - 1


def test_a_streamed_message_has_its_events_in_order(server):
    body = {"messages": HI, "tools": [TOOL], "thinking": {"type": "adaptive"}, "temperature": 0}
    events = server.events(MESSAGES, body)
    typed = [TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(data) for _, data in events]
    assert [event.type for event in typed] == [name for name, _ in events]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert steps_of(events) == ["message_start", *block * 3, "message_delta", "message_stop"]
    message = anthropic.types.Message.model_validate(server.reply(MESSAGES, body))
    thinking, text, called = message.content
    assert (thinking.thinking, text.text, called.input) == ("Let me see.", "One moment.", {"city": "Paris"})
    assert typed[-2].delta.stop_reason == message.stop_reason == "tool_use"


def test_reasoning_is_counted_to_the_token_with_drafts_too(server):
    server.script = lambda prompt: "Let me see. Yes."
    body, tokenizer = (
        {"input": "Let me see.\n</think>\n\nLet me see. Yes.", "temperature": 0},
        server.core.model.tokenizer,
    )
    usages = [server.reply(RESPONSES, body | {"draft": draft})["usage"] for draft in ("none", "auto", "auto")]
    assert server.metric("accepted_tokens_total") > 10
    expected = len(tokenizer.encode("<think>\nLet me see."))
    assert [usage["output_tokens_details"]["reasoning_tokens"] for usage in usages] == [expected] * 3


def test_each_protocol_says_why_an_answer_ended(server):
    server.script = lambda prompt: "One, two."
    for more, reason, string in (
        ({}, "end_turn", None),
        ({"stop_sequences": ["x", ","]}, "stop_sequence", ","),
        ({"max_tokens": 2}, "max_tokens", None),
    ):
        reply = server.reply(MESSAGES, {"messages": HI} | more)
        assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, string)
    name, data = server.events(RESPONSES, {"input": "Hi", "max_output_tokens": 2})[-1]
    assert (name, data["response"]["incomplete_details"]) == ("response.incomplete", {"reason": "max_output_tokens"})


def test_structured_output_and_forced_calls(server):
    server.script, schema = lambda prompt: "No.", {"const": {"a": [1]}}
    response = server.client.responses.create(
        model="m", input="Hi", text={"format": {"type": "json_schema", "name": "n", "schema": schema}}
    )
    message = server.reply(
        MESSAGES, {"messages": HI, "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    )
    assert response.output_text == message["content"][0]["text"] == '{"a": [1]}'
    forced = server.reply(
        RESPONSES,
        {"input": "Hi", "tools": [{"type": "function", "name": "f"}], "tool_choice": {"type": "function", "name": "f"}},
    )
    assert forced["output"][-1]["arguments"] == "{}"
    forced = server.reply(
        MESSAGES, {"messages": HI, "tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "f"}}
    )
    assert [(block["name"], block["input"]) for block in forced["content"]] == [("f", {})]


def test_free_form_and_namespaced_tools_are_called_and_hosted_ones_passed_over(server):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    tools = [patch, {"type": "web_search"}, {"type": "namespace", "name": "sky", "tools": [FUNCTION]}]
    text = f"{HERMES.call('patch', {'input': 'a b'})}\n{CALL.replace('get_', 'sky.get_')}"
    server.script, body = (
        lambda prompt: text,
        {"input": HI, "tools": tools, "store": False, "instructions": "Work.", "reasoning": {"effort": "low"}},
    )
    events = [
        TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(d)
        for _, d in server.events(RESPONSES, body)
    ]
    _, custom, function = events[-1].response.output
    assert (custom.type, custom.input, function.namespace, function.name) == (
        "custom_tool_call",
        "a b",
        "sky",
        "get_weather",
    )
    history = [*HI, *(item.model_dump() for item in events[-1].response.output), {"type": "web_search_call", "id": "w"}]
    history.append({"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Applied"})
    assert (
        server.call(RESPONSES, body | {"input": history}).headers["X-Tokenleap-Ignored"]
        == "tools.patch.format, tools.web_search, input.web_search_call"
    )
    assert all(part in server.prompts[-1] for part in ("start: X", text, "Applied"))


def test_stored_responses(server, padded_target):
    server.script, create = lambda prompt: "Noted.", server.client.responses.create
    first = create(model="m", input="Hi", instructions="Only now.")
    create(model="m", input="More", previous_response_id=first.id)
    create(
        model="m",
        input=[
            *HI,
            *({"type": "item_reference", "id": item.id} for item in first.output),
            {"role": "user", "content": "More"},
        ],
    )
    assert server.prompts[1] == server.prompts[2]
    assert "Noted." in server.prompts[1] and "Only now." not in server.prompts[1]
    assert server.client.responses.retrieve(first.id) == first
    assert "limit of 512" in server.call(RESPONSES, {"input": [{"id": first.output[0].id}] * 513}).text
    server.client.responses.delete(first.id)
    for response in (first, create(model="m", input="Hi", store=False)):
        with pytest.raises(openai.BadRequestError, match="no response that the server still has"):
            create(model="m", input="More", previous_response_id=response.id)
    with scripted(padded_target, isolate=True) as isolated:
        assert isolated.call(f"{RESPONSES}/{isolated.reply(RESPONSES, {'input': 'Hi'})['id']}").status == 404


def kept_by(store, added):
    for owner, name, size in added:
        store.add(owner, {"id": name, "output": []}, [{"": "x" * size}], None)
    return [name for owner, name, _ in added if store.get(owner, name)]


def test_the_store_drops_what_has_held_the_most_room_unused_of_the_key_that_holds_the_most(monkeypatch):
    equal = [("k", "a", 100), ("k", "b", 100), ("k", "huge", 300), ("k", "c", 100)]
    assert kept_by(ResponseStore(300), equal) == ["b", "c"]
    large = [("k", "small", 10), *(("k", str(number), 4000) for number in range(9))]
    assert kept_by(ResponseStore(10_000), large) == ["small", "7", "8"]
    assert kept_by(ResponseStore(10_000), [("other", "first", 4000), *large[1:]]) == ["first", "8"]
    monkeypatch.setattr("tokenleap.server.store.MAX_RESPONSES", 3)
    assert kept_by(ResponseStore(), [("other", "first", 4000), *large]) == ["first", "7", "8"]


def test_items_that_add_tools_or_carry_text_are_used_and_any_other_is_named(server):
    search = {
        "type": "tool_search",
        "execution": "client",
        "description": "Finds tools.",
        "parameters": {"type": "object"},
    }
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "added"}]},
        {"type": "input_text", "text": "Bare text."},
        {
            "type": "agent_message",
            "author": "planner",
            "recipient": "coder",
            "content": [{"type": "input_text", "text": "Begin."}],
        },
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "sky"}},
        {
            "type": "tool_search_output",
            "call_id": "1",
            "tools": [{"type": "namespace", "name": "sky", "tools": [FUNCTION]}],
        },
        {"type": "shell_call_output", "output": [{"stdout": "Never shown."}]},
    ]
    server.script = lambda prompt: "\n".join(
        [CALL.replace("get_", "sky.get_"), HERMES.call("tool_search", {"query": "sea"})]
    )
    response = server.call(RESPONSES, {"instructions": "Work.", "input": items, "tools": [search]})
    assert response.headers["X-Tokenleap-Ignored"] == "input.shell_call_output"
    first = openai.types.responses.Response.model_validate_json(response.text)
    called, searched = first.output
    assert (called.namespace, searched.type, searched.arguments) == ("sky", "tool_search_call", {"query": "sea"})
    events = server.events(
        RESPONSES, {"instructions": "Work.", "input": "More", "previous_response_id": first.id, "tools": [search]}
    )
    typed = [TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(data) for _, data in events]
    assert [item.type for item in typed[-1].response.output] == ["function_call", "tool_search_call"]
    texts = [
        "added",
        "Bare text.",
        "from planner to coder:\nBegin.",
        '"query": "sky"',
        "Tools found: sky.get_weather",
        "Finds tools.",
    ]
    assert [(all(text in prompt for text in texts), "Never" in prompt) for prompt in server.prompts] == [
        (True, False)
    ] * 2


def test_a_document_of_text_is_read_and_a_block_of_a_hosted_tool_is_named(server):
    blocks = [
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "One."}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Two."}]}},
        {
            "type": "search_result",
            "title": "Hit",
            "source": "a.example",
            "content": [{"type": "text", "text": "Three."}],
        },
        {"type": "web_search_tool_result", "content": [{"type": "web_search_result", "title": "Four."}]},
        {"type": "text", "text": "Sum up."},
    ]
    response = server.call(MESSAGES, {"messages": [{"role": "user", "content": blocks}], "max_tokens": 1})
    assert response.headers["X-Tokenleap-Ignored"] == "content.web_search_tool_result"
    assert "Notes\nOne.\n\nTwo.\n\nHit\na.example\nThree.\n\nSum up." in server.prompts[0]


def test_an_image_is_refused_only_in_the_newest_users_message(server):
    image, url = {"type": "image", "source": {}}, {"type": "image_url", "image_url": {"url": "data:"}}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
    returned = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image]}]}
    output = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]}
    for path, field, history, part in (
        (CHAT, "messages", [call, {"role": "tool", "tool_call_id": "1", "content": [url]}], url),
        (MESSAGES, "messages", [used, returned], image),
        (RESPONSES, "input", [{"type": "function_call", "call_id": "1", "name": "f"}, output], {"type": "input_image"}),
    ):
        shown = {"role": "user", "content": [part]}
        server.reply(path, {field: [shown, *history], "max_tokens": 1})
        assert server.prompts[-1].count("image") == 2
        assert server.call(path, {field: [*HI, *history, shown]}).status == 400


def test_each_protocol_tells_of_a_prompt_that_is_too_long_in_its_own_words(server):
    text, count = "x" * 9000, server.reply(f"{MESSAGES}/count_tokens", asking(MESSAGES, "x" * 9000))["input_tokens"]
    errors = {path: json.loads(server.call(path, asking(path, text)).text)["error"] for path in PROTOCOLS}
    assert errors[MESSAGES]["message"].startswith(f"prompt is too long: {count} tokens > 8191 maximum")
    assert errors[CHAT]["message"].startswith(
        "This model's maximum context length is 8192 tokens. However, your messages"
    )
    assert errors[RESPONSES]["message"].startswith("Your input exceeds the context window of this model.")
    assert errors[CHAT]["code"] == errors[RESPONSES]["code"] == "context_length_exceeded"
    (first, _), *_, (last, data) = server.events(RESPONSES, {"input": text})
    assert (first, last) == ("response.created", "response.failed")
    assert data["response"]["error"] == {"code": "context_length_exceeded", "message": errors[RESPONSES]["message"]}


def test_a_line_that_changes_with_each_request_does_not_defeat_the_cache(server):
    for stamp in ("a1b2c", "3d4e5"):
        line = f"x-anthropic-billing-header: cc_version=2.1.9.{stamp[:3]}; cc_entrypoint=cli; cch={stamp};"
        system = [
            {"type": "text", "text": line},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]
        usage = server.reply(f"{MESSAGES}?beta=true", {"system": system, "messages": HI, "max_tokens": 1})["usage"]
    assert (usage["input_tokens"], server.prompts[0].startswith("<|im_start|>system\nBe brief.")) == (1, True)


def test_anthropics_errors_have_its_shape(padded_target):
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with scripted(padded_target, api_key="k") as server:
        for key, messages, kind, words in (
            ("wrong", HI, "authentication_error", "x-api-key"),
            ("k", image, "invalid_request_error", "image"),
            ("k", [{"role": "user", "content": "x" * 9000}], "invalid_request_error", "prompt is too long"),
        ):
            client = anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)
            with pytest.raises(anthropic.APIStatusError) as raised:
                client.messages.create(model="m", max_tokens=1, messages=messages)
            error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
            assert (error.type, words in error.message) == (kind, True)
        assert client.messages.count_tokens(model="m", messages=messages).input_tokens > 9000
        assert [model.max_input_tokens for model in client.models.list()] == [8192]


def test_a_failure_ends_each_stream_in_its_own_way(server):
    server.core._loop._pick = lambda *arguments: 1 / 0
    name, data = server.events(RESPONSES, {"input": "Hi"})[-1]
    assert (name, openai.types.responses.ResponseFailedEvent.model_validate(data).response.status) == (
        "response.failed",
        "failed",
    )
    name, data = server.events(MESSAGES, {"messages": HI})[-1]
    assert (name, anthropic.types.ErrorResponse.model_validate(data).error.type) == ("error", "api_error")
