"""The server's limits and guards, and clients that misbehave."""

import asyncio
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import families, tiny
from support.batches import on_each_job
from support.block_drafts import Naive
from support.command import tokenleap
from support.heads import Head
from support.scripted import plain
from support.serving import CHAT, HI, MESSAGES, RESPONSES, TEXT, in_process, in_thread, wait_until

from tokenleap import Engine, load_model
from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.engine.batch_thread import Updates
from tokenleap.engine.results import Stats, Update
from tokenleap.engine.text_stream import Span
from tokenleap.server import answering, launcher
from tokenleap.server.app import app_over
from tokenleap.server.metrics import Metrics
from tokenleap.server.options import ServerOptions

ASK = {"messages": HI, "max_tokens": 3, "temperature": 0}
ENDLESS = {"messages": HI, "temperature": 0, "stream": True}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}}


def engine_of(target, draft="lookup", **options):
    return Engine(target, draft, threads=1, **options)


@pytest.fixture(scope="module")
def server(target):
    with in_thread(engine_of(target)) as server:
        yield server


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    """Its answers run on for longer than any test waits."""
    return tiny.save_model(tmp_path_factory.mktemp("long"), tiny.llama(max_position_embeddings=1 << 20))


def error_of(response, status=400):
    assert response.status == status, response.text
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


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
    ({"grammar": "root ::= x"}, "grammar is not supported"),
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


def test_the_key_guards_all_but_the_page_and_health(target):
    with in_thread(engine_of(target), api_key="sesame") as server:
        for path, body in [(CHAT, ASK), (TEXT, {"prompt": "a"}), ("/v1/models", None), ("/metrics", None)]:
            for wrong in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame"):
                assert error_of(server.call(path, body, {"Authorization": wrong}), 401)["code"] == "invalid_api_key"
            assert server.call(path, body, {"Authorization": "Bearer sesame"}).status == 200
        assert [server.call(path).status for path in ("/", "/page.js", "/health")] == [200] * 3


def test_other_origins_and_hosts_are_refused_unless_allowed(server, target):
    for host in ("app.example", "localhost.app.example", "app.example@localhost", "[", ""):
        assert "--allow-host" in error_of(server.call(CHAT, ASK, {"Host": host}), 403)["message"]
    for origin in ("http://app.example", "null", "http://127.0.0.1:1"):
        assert "--allow-origin" in error_of(server.call(CHAT, ASK, {"Origin": origin}), 403)["message"]
    for headers in ({"Origin": server.url}, {"Host": "LOCALHOST:80"}, {"Host": "[::1]:80"}):
        assert server.call(CHAT, ASK, headers).status == 200

    allowed = {"allowed_origins": ["http://app.example"], "allowed_hosts": ["box.example"], "api_key": "k"}
    with in_thread(engine_of(target), **allowed) as server:
        headers = {"Origin": "http://app.example", "Host": "box.example:8000"}
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = server.call(CHAT, headers=headers | asking, method="OPTIONS")
        for response in (preflight, server.call(CHAT, ASK, headers | {"Authorization": "Bearer k"})):
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, "http://app.example")
        assert server.call(CHAT, ASK, {"Origin": "http://other.example"}).status == 403


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_says_when_to_retry_and_leaving_frees_a_place(long_folder, stream):
    with in_thread(engine_of(load_model(long_folder), context=1 << 20), parallel=1, queue=1) as server:
        running = server.send(CHAT, ENDLESS | {"stream": stream})
        server.wait_for("requests_running", 1)
        waiting = server.send(CHAT, ENDLESS | {"stream": stream})
        server.wait_for("requests_waiting", 1)
        refusal = server.call(CHAT, ASK)
        assert (error_of(refusal, 429)["code"], refusal.headers["Retry-After"]) == ("queue_full", "1")
        waiting.close()
        server.wait_for("requests_waiting", 0)
        running.close()
        server.wait_for("answers_total", 2, reason="cancelled")
        assert server.call(CHAT, ASK).status == 200


def test_a_client_that_stops_reading_is_dropped(long_folder, monkeypatch):
    monkeypatch.setattr(answering, "STALL_SECONDS", 0.3)
    with (
        in_thread(engine_of(load_model(long_folder), context=1 << 20), parallel=2) as server,
        closing(server.send(CHAT, ENDLESS | {"logprobs": True, "top_logprobs": 20})),
    ):
        assert server.call(CHAT, ASK).status == 200
        server.wait_for("answers_total", 1, reason="cancelled")
        assert server.metric("requests_running") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_failing_request_gets_its_error_and_another_its_answer(target, stream):
    engine, both = engine_of(target), threading.Event()
    pick, step, batch_sizes = engine._core._loop._pick, engine._core._loop.step, set()
    engine._core._loop.step = lambda requests: batch_sizes.add(len(requests)) or step(requests)

    def failing(logits, row, request):
        both.wait(60)
        return 1 / 0 if request.sampler.seed == 13 and request.stats.generated == 2 else pick(logits, row, request)

    engine._core._loop._pick = failing
    on_each_job(engine._core, (submitted := []).append)
    with in_thread(engine) as server:
        doomed = server.send(CHAT, ASK | {"seed": 13, "max_tokens": 9, "stream": stream})
        other = server.send(CHAT, ASK | {"max_tokens": 40})
        wait_until(lambda: len(submitted), 2)
        server.call("/health")  # the event loop has then finished submitting the second
        both.set()
        with closing(doomed), closing(other):
            response = doomed.getresponse()
            assert (response.status, b"server_error" in response.read()) == (200 if stream else 500, True)
            assert json.load(other.getresponse())["choices"][0]["message"]["content"] == plain(target, HI, 40).text
    assert 2 in batch_sizes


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


@pytest.mark.slow
def test_sigterm_lets_answers_end(llama_folder, target):
    with in_process(llama_folder, "--draft", "none", "--parallel", 1) as server:
        assert "warning" not in server.notes
        # The answers outgrow the socket's buffers, so they are unfinished at the signal on a machine of any speed.
        connection = server.send(CHAT, ENDLESS | {"n": 2, "logprobs": True, "top_logprobs": 8})
        response = connection.getresponse()
        server.process.send_signal(signal.SIGTERM)
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        assert server.process.wait(60) == 0
        connection.close()
    texts = [choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"]]
    assert "".join(texts) == plain(target, HI, None).text * 2


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/chat/comp", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea"]
)
def test_a_connection_whose_headers_do_not_arrive_is_closed(target, monkeypatch, sent):
    monkeypatch.setattr(launcher, "HEADER_SECONDS", 0.2)
    with in_thread(engine_of(target)) as server, socket.create_connection(("127.0.0.1", server.port), 4) as idle:
        idle.sendall(sent)
        with suppress(ConnectionResetError):
            while idle.recv(4096):
                pass
        assert server.call(CHAT, ASK | {"max_tokens": 900}).status == 200


def test_sigterm_does_not_wait_for_connections_that_have_sent_no_request(llama_folder):
    with (
        in_process(llama_folder, "--draft", "none") as server,
        socket.create_connection(("127.0.0.1", server.port)) as idle,
    ):
        idle.sendall(b"POST /v1/chat/comp")
        server.call("/health")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(launcher.HEADER_SECONDS + 30) == 0


def test_when_the_worker_dies_requests_fail_and_health_says_so(target):
    with in_thread(engine_of(target)) as server:
        server.core.step = lambda: 1 / 0
        for _ in range(2):
            assert error_of(server.call(CHAT, ASK), 503)["code"] == "engine_stopped"
        health = server.call("/health")
        assert (health.status, json.loads(health.text)["status"]) == (503, "failed")


@pytest.mark.slow
def test_bad_flags_get_one_line_before_a_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in [
            (["--port", taken.getsockname()[1]], "cannot listen"),
            (["--api-key", ""], "--api-key"),
            (["--api-key", "k", "--no-api-key"], "contradicts"),
            (["--allow-origin", "app.example"], "--allow-origin"),
        ]:
            (line,) = tokenleap("serve", "./absent", *flags, status=1)[1].splitlines()
            assert message in line


def test_a_backlog_of_updates_is_not_written_to_a_client_that_has_left(target):
    async def messages_sent():
        updates, gone, sent = Updates(lambda: None), asyncio.Event(), []
        for _ in range(50):
            updates.put_nowait(Update(0, [1], [Span("a", None)], [], Stats(1, 0), 1, span_counts=[1]))
        incoming = [{"type": "http.request", "body": json.dumps(ASK | {"stream": True}).encode()}]

        async def send(message):
            sent.append(message)
            gone.set()

        async def receive():
            return incoming.pop() if incoming else await gone.wait() and {"type": "http.disconnect"}

        async def submit(requests, executor):
            return updates

        scope = {"type": "http", "method": "POST", "path": CHAT, "query_string": b"", "server": ("127.0.0.1", 1)}
        worker, model = SimpleNamespace(submit=submit, num_cores=1, can_erase=False), engine_of(target)._core.model
        with app_over(worker, model, Metrics(dict), ServerOptions()) as app:
            await app(scope | {"headers": [(b"host", b"localhost")]}, receive, send)
        return len(sent)

    assert 2 <= asyncio.run(messages_sent()) <= 6
