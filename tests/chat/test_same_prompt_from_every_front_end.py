"""The same conversation is the same tokens through the terminal, Python and each protocol."""

import json
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.batches import on_each_job
from support.dialects import FAMILIES, SMOLLM3_LIKE, stand_in_template, with_template
from support.serving import CHAT, MESSAGES, RESPONSES, in_thread

from tokenleap import Engine
from tokenleap.cli.chat import Chat
from tokenleap.cli.conversation import Conversation
from tokenleap.cli.display import Display

TEXTS = st.lists(st.sampled_from(["a", " b", "é\n", "<|im_end|>", "<tool_call>", '"{']), min_size=1, max_size=3).map(
    lambda parts: "T" + "".join(parts) + "."
)
ARGUMENTS = st.dictionaries(st.sampled_from("xy"), TEXTS | st.integers(0, 9) | st.lists(st.booleans(), max_size=2))
CALLS = st.lists(st.tuples(st.sampled_from("fg"), ARGUMENTS, TEXTS), max_size=2)  # Each has its result.
# An exchange is a question, and the assistant's reasoning, text and calls.
EXCHANGES = st.tuples(TEXTS, st.just("") | TEXTS, TEXTS, CALLS)
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string"}}}
WAYS = ["qwen3", "smollm3", "qwen3.5", "gemma4", "llama3"]


def for_python(systems, exchanges, question):
    messages = [{"role": role, "content": text} for role, text in zip(("system", "developer"), systems, strict=False)]
    for turn, (asked, reasoning, text, calls) in enumerate(exchanges):
        entries = [
            {"id": f"{turn}-{i}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for i, (name, arguments, _) in enumerate(calls)
        ]
        answer = {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": entries}
        messages += [{"role": "user", "content": asked}, {key: value for key, value in answer.items() if value}]
        messages += [{"role": "tool", "tool_call_id": f"{turn}-{i}", "content": c[2]} for i, c in enumerate(calls)]
    return [*messages, {"role": "user", "content": question}]


def for_responses(systems, exchanges, question):
    items = [{"role": "developer", "content": text} for text in systems[1:]]
    for turn, (asked, reasoning, text, calls) in enumerate(exchanges):
        items.append({"role": "user", "content": [{"type": "input_text", "text": asked}]})
        items += [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]}] * bool(reasoning)
        items.append({"role": "assistant", "content": [{"type": "output_text", "text": text}]})
        for i, (name, arguments, _) in enumerate(calls):
            items.append(
                {"type": "function_call", "call_id": f"{turn}-{i}", "name": name, "arguments": json.dumps(arguments)}
            )
        items += [
            {"type": "function_call_output", "call_id": f"{turn}-{i}", "output": c[2]} for i, c in enumerate(calls)
        ]
    return {"instructions": systems[0] if systems else None, "input": [*items, {"role": "user", "content": question}]}


def for_messages(systems, exchanges, question):
    messages, results = [], []
    for turn, (asked, reasoning, text, calls) in enumerate(exchanges):
        blocks = [{"type": "thinking", "thinking": reasoning}] * bool(reasoning) + [{"type": "text", "text": text}]
        blocks += [{"type": "tool_use", "id": f"{turn}-{i}", "name": c[0], "input": c[1]} for i, c in enumerate(calls)]
        messages += [{"role": "user", "content": [*results, {"type": "text", "text": asked}]}]
        messages += [{"role": "assistant", "content": blocks}]
        results = [{"type": "tool_result", "tool_use_id": f"{turn}-{i}", "content": c[2]} for i, c in enumerate(calls)]
    messages.append({"role": "user", "content": [*results, {"type": "text", "text": question}]})
    return {"system": [{"type": "text", "text": text} for text in systems], "messages": messages}


@pytest.fixture(scope="module", params=WAYS)
def front_ends(request, padded_target):
    """An engine, a server on another, and a list that gets every request that reaches either core."""
    family = FAMILIES["qwen3" if request.param == "smollm3" else request.param]
    target = with_template(
        padded_target, family, SMOLLM3_LIKE if request.param == "smollm3" else stand_in_template(family)
    )
    engine, served, requests = (
        Engine(target, "none", threads=1, batch=512),
        Engine(target, "none", threads=1, batch=512),
        [],
    )
    for each in (engine, served):
        on_each_job(each._core, requests.extend)
    with ExitStack() as stack:
        yield engine, stack.enter_context(in_thread(served)), requests


@settings(max_examples=12)
@given(
    st.lists(TEXTS, max_size=2), st.lists(EXCHANGES, max_size=3), TEXTS, st.sampled_from(["", "f", "fg"]), st.booleans()
)
def test_every_front_end_makes_the_same_tokens(front_ends, systems, exchanges, question, names, think):
    engine, server, requests = front_ends
    requests.clear()
    tools = [{"name": name, "description": "Does it.", "parameters": PARAMETERS} for name in names]
    messages, effort = for_python(systems, exchanges, question), "high" if think else "none"
    engine.generate(messages, tools=tools, think=think, max_tokens=1)
    chat = {"messages": messages, "tools": [{"function": tool} for tool in tools], "reasoning_effort": effort}
    responses = for_responses(systems, exchanges, question) | {"tools": tools, "reasoning": {"effort": effort}}
    anthropic = for_messages(systems, exchanges, question) | {"thinking": {"type": "enabled" if think else "disabled"}}
    anthropic["tools"] = [
        {"name": each["name"], "description": "Does it.", "input_schema": PARAMETERS} for each in tools
    ]
    for path, body in ((CHAT, chat), (RESPONSES, responses), (MESSAGES, anthropic)):
        server.reply(path, body | {"max_tokens": 1})
    if not tools:  # The terminal offers none, but a chat that it loads may have calls.
        talk = Conversation(think=think, messages=messages[:-1])
        Chat(engine, talk, {"max_tokens": 1}, Display(True, False, False, 1), raw=False)._handle(question)

    (tokens,) = {request.tokens for request in requests}
    assert (len(requests), list(tokens)) == (4 + (not tools), engine.encode(messages, think=think, tools=tools))
    assert server.reply(f"{MESSAGES}/count_tokens", anthropic)["input_tokens"] == len(tokens)
    results = [result for *_, calls in exchanges for *_, result in calls]
    assert all(text in engine._core.model.tokenizer.decode(tokens) for text in (*systems, question, *results))
