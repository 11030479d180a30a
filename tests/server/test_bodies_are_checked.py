"""A bad body gets an error that names its field, and a good one an answer in its protocol's shape."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scripted import plain
from support.serving import ASK, CHAT, HI, MESSAGES, RESPONSES, TEXT, TOOL, engine_of, error_of, in_thread


@pytest.fixture(scope="module")
def server(target):
    with in_thread(engine_of(target)) as server:
        yield server


def nested(depth):
    return [nested(depth - 1)] if depth else 0


BAD_FIELDS = [
    ({"messages": []}, "messages is empty"),
    ({"messages": None}, "messages is missing"),
    ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
    ({"messages": [{"role": "user", "content": "x1" * 500_000}]}, "the prompt has about"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": -3}, "max_tokens"),
    ({"n": 129}, "n must be"),
    ({"stop": [1]}, "stop[0]"),
    ({"stop": ["x"] * 129}, "limit of 128"),
    ({"stream": "often"}, "stream"),
    ({"logit_bias": {"1": 101}}, "logit_bias.1"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}}, "thing"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}}}, "other.json"),
    ({"tools": [TOOL, TOOL]}, "tools[1].function.name"),
    ({"tool_choice": "required"}, "no tools"),
    ({"metadata": nested(64)}, "deeper than the limit of 64"),
    ({"guided_choice": ["x"]}, "guided_choice is not supported"),
    ({"functions": [TOOL["function"]]}, "functions is not supported"),
    ({"modalities": ["audio"]}, "modalities is not supported"),
    # These two depend on the model.
    ({"messages": [{"role": "user", "content": "x" * 2000}]}, "2,017 tokens, and a context of 1,024"),
    ({"logit_bias": {"264": 1}}, "0 to 263"),
]
BAD_BODIES = [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"temperature": NaN}', b"[" * 100_000, b"1" * 5000]


@pytest.mark.parametrize(("change", "message"), BAD_FIELDS, ids=[message for _, message in BAD_FIELDS])
def test_a_bad_field_is_named(server, change, message):
    assert message in error_of(server.call(CHAT, ASK | change))["message"]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "tools[0].function.parameters"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
    ],
)
def test_a_bad_tool_gets_the_path_of_its_field(server, change, param):
    error = error_of(server.call(CHAT, ASK | change))
    assert (error["param"], error["message"].split()[0]) == (param, param)


def test_bad_bodies_and_routes_get_openais_shape(server):
    for body in BAD_BODIES:
        assert "the body" in error_of(server.call(CHAT, body))["message"]
    assert "4,194,304 bytes" in error_of(server.call(CHAT, b" " * (4 << 20) + b"1"), 413)["message"]
    assert error_of(server.call(TEXT, {"prompt": "a", "best_of": 2}))["code"] == "unsupported_parameter"
    assert "token id 264" in error_of(server.call(TEXT, {"prompt": [264]}))["message"]
    assert "GET" in error_of(server.call(CHAT), 405)["message"]
    assert error_of(server.call("/v1/models/other"), 404)["code"] == "model_not_found"


def test_what_cannot_change_the_answer_is_accepted(server, target):
    extras = {"user": "me", "metadata": nested(63), "modalities": ["text"], "audio": None, "stop": [], "tools": []}
    assert server.chat(max_tokens=9, temperature=0, extra_body=extras).choices[0].message.content == (
        plain(target, HI, 9).text
    )


FULL = ASK | {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "b"},
    ],
    "tools": [TOOL],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array", "maxItems": 1}}},
    "prediction": {"type": "content", "content": "c"},
    "stream_options": {"include_usage": True},
    "chat_template_kwargs": {"enable_thinking": False},
    **{"stop": ["d"], "logit_bias": {"1": 1}, "logprobs": True, "top_logprobs": 1, "n": 2, "seed": 1, "top_p": 0.5},
}
ODD = st.sampled_from([None, True, -1, 0, 1.5, 2**70, 10**400, 1e300, "", "\0", "é", [], [None], [[]], {}, {"": {}}])


def spoilt(data, value):
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 5)) == 5:
        return data.draw(ODD)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = spoilt(data, value[key])
    return copy


SCHEMA = {
    "properties": {"a": {"$ref": "#/$defs/b"}},
    "required": ["a"],
    "$defs": {
        "b": {
            "oneOf": [
                {"type": "string", "format": "date", "maxLength": 12},
                {"type": "integer", "minimum": 1, "enum": [2]},
            ]
        }
    },
}
FULL_BODIES = {
    CHAT: FULL,
    TEXT: {"prompt": ["a", [1]], "echo": True, "logprobs": 1, "max_tokens": 2, "logit_bias": [[1, False]]},
    RESPONSES: {
        "input": [
            *HI,
            {"type": "reasoning", "summary": [{"text": "a"}]},
            {"type": "function_call", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "output": "b"},
        ],
        "tools": [
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "custom", "name": "f", "format": {"definition": "c"}}],
            }
        ],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_output_tokens": 2,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            *HI,
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [{"text": "b"}]}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "max_tokens": 2,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("path", FULL_BODIES)
@given(data=st.data())
def test_no_spoilt_request_is_a_server_error(server, path, data):
    assert server.call(path, FULL_BODIES[path]).status == 200
    for _ in range(3):
        response = server.call(path, spoilt(data, FULL_BODIES[path]), method="POST")
        assert response.status == 200 or (response.status, "message" in response.text) == (400, True), response.text


def test_a_stream_has_its_roles_usage_and_end(server):
    body = ASK | {"stream": True, "n": 2, "stream_options": {"include_usage": True}}
    *events, done, rest = server.call(CHAT, body).text.split("\n\n")
    *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    assert (done, rest, usage["choices"], usage["usage"]["completion_tokens"]) == ("data: [DONE]", "", [], 6)
    for index in range(2):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert [choice["delta"].get("role") for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + ["length"]
