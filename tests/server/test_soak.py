"""Many clients of every kind, with bad bodies and oversized schemas among them, against one server with little memory.

TOKENLEAP_SOAK sets the number of requests, and TOKENLEAP_SOAK_MODEL a model other than the tiny one.
"""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from support.serving import CHAT, HI, MESSAGES, RESPONSES, TEXT, in_process

from tokenleap.engine.schemas.enforced import MAX_DEPTH, MAX_SUBSCHEMAS

pytestmark = pytest.mark.slow

BAD_BODIES = [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"messages": 1, "input": 1, "tokens": 1, "n": []}']
POSTS = [CHAT, TEXT, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens", "/infill", "/tokenize", "/detokenize"]


def some_schema(rng):
    """From a hundredth of a limit to ten times it."""
    scale = 10 ** rng.uniform(-2, 1)
    depth, count = int(scale * MAX_DEPTH), int(scale * MAX_SUBSCHEMAS)

    def chain(link):
        return {
            "$ref": "#/$defs/0",
            "$defs": {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(depth)} | {str(depth): {}},
        }

    def ring():
        links = (
            {"a": {"$ref": f"#/$defs/{(i + 1) % depth}"}, "b": {"$ref": f"#/$defs/{rng.randrange(depth)}"}}
            for i in range(depth)
        )
        return {"$ref": "#/$defs/0", "$defs": {str(i): {"properties": each} for i, each in enumerate(links)}}

    def later(schema):
        return {"properties": {"a": {"const": 1}, "b": {"type": "string", **schema}}, "required": ["a", "b"]}

    kinds = [
        lambda: chain(lambda ref: {"properties": {"a": ref}, "required": ["a"]}),
        lambda: chain(lambda ref: {"anyOf": [ref, ref]}),
        lambda: chain(lambda ref: {"allOf": [ref, {"anyOf": [{"required": [str(rng.random())]}, {}]}]}),
        ring,
        lambda: {"properties": {f"p{i}": {} for i in range(count)}},
        lambda: later({"enum": [f"{rng.random():.8f}" for _ in range(count)]}),
        lambda: later({"pattern": f"^((a{{{depth}}}){{{depth}}}){{{depth}}}$"}),
        lambda: later({"pattern": f"^[ab]*a[ab]{{{depth}}}$", "minLength": count}),
        lambda: later({"type": "array", "minItems": count, "uniqueItems": True}),
    ]
    return {"type": "object", **rng.choice(kinds)()}


def visit(server, seed):
    """One client, of a kind that the seed picks."""
    rng = random.Random(seed)
    text = " ".join(rng.choices(["the", "an", "inner", "zoo", "é"], k=rng.randrange(1, 40)))
    asked = {"max_tokens": 12, "seed": seed, "stream": seed % 2 == 0}
    chat = asked | {"messages": [{"role": "user", "content": text}]}
    match rng.randrange(10):
        case 0:
            assert server.call(rng.choice(POSTS), rng.choice(BAD_BODIES)).status == 400
            return
        case 1:
            path, body = rng.choice(
                [(CHAT, chat | {"max_tokens": None}), (CHAT, b'{"messages": '), (RESPONSES, {"input": text})]
            )
            server.send(path, body, {"Content-Length": "99"} if isinstance(body, bytes) else None).close()
            return
        case 2:
            with closing(server.send(CHAT, chat | {"max_tokens": None, "stream": True, "n": 2})) as connection:
                assert connection.getresponse().readline().startswith((b"data: ", b": "))
            return
        case 3 | 4 | 5:
            schema = some_schema(rng)
            form = {"type": "json_schema", "schema": schema}
            choices = [
                (CHAT, chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
                (RESPONSES, asked | {"input": text, "text": {"format": form}}),
                (MESSAGES, chat | {"output_config": {"format": form}}),
                (MESSAGES, chat | {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}),
            ]
            statuses = (200, 400, 413)
        case _:
            choices = [
                (CHAT, chat | rng.choice([{}, {"logprobs": True, "n": 2}, {"prediction": {"content": text}}])),
                (CHAT, chat | {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}),
                (TEXT, asked | {"prompt": [text, text], "echo": True, "logprobs": 1}),
                (RESPONSES, asked | {"input": text}),
                (MESSAGES, chat),
                (f"{MESSAGES}/count_tokens", chat),
                ("/tokenize", {"content": text}),
                ("/detokenize", {"tokens": [1, 2]}),
                ("/infill", asked | {"input_prefix": text}),
                (rng.choice(["/v1/models", "/health", "/openapi.json"]), None),
            ]
            statuses = (200,)
    path, body = rng.choice(choices)
    response = server.call(path, body)
    assert response.status in statuses or "filling in the middle" in response.text, response.text
    assert "the request failed" not in response.text


# A process of its own, since the other clients keep this interpreter busy. It reads one stream after another until
# its input is closed, and prints the longest time between two chunks.
LISTENER = """
import json, select, sys, time, urllib.request
longest, body = 0.0, {"prompt": "Hi", "stream": True, "max_tokens": 900, "logit_bias": {"70": 100}}
while not select.select([sys.stdin], [], [], 0)[0]:
    with urllib.request.urlopen(sys.argv[1], json.dumps(body).encode()) as response:
        times = [time.monotonic() for line in response if line.startswith(b"data: ")]
    longest = max(longest, *(after - before for before, after in zip(times, times[1:])))
print(longest)
"""


def test_a_soak_ends_with_no_failure_no_lost_sequence_and_flat_memory(llama_folder, sibling_folder):
    count, model = int(os.environ.get("TOKENLEAP_SOAK", 160)), os.environ.get("TOKENLEAP_SOAK_MODEL")
    drafts = [] if model else ["--draft", "lookup", "--draft", sibling_folder, "--schedule", "tree", "--max-draft", 4]
    flags = ["--parallel", 4, "--cache-gb", 0.2 if model else 0.004, *drafts]
    with in_process(model or llama_folder, *flags) as server, ThreadPoolExecutor(6) as clients:
        process, megabytes = psutil.Process(server.process.pid), []
        if sys.platform == "linux":
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (1 << 30),) * 2)
        command = [sys.executable, "-c", LISTENER, server.url + TEXT]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as listener:
            for part in range(4):
                list(clients.map(lambda seed: visit(server, seed), range(part, count, 4)))
                megabytes.append(round(process.memory_info().rss / 1e6))
            gap = float(listener.communicate()[0])
        print(f"resident megabytes after each quarter: {megabytes}; the longest gap: {gap:.2f} s")
        server.wait_for("requests_running", 0)
        assert megabytes[3] < 1.1 * megabytes[1] + 60  # the allocator keeps what the largest schema so far needed
        assert [line for line in server.log if " 500 " in line or "Traceback" in line] == []
        assert server.metric("answers_total", reason="cancelled") > 0
        assert 0 < server.metric("cache_allocated_bytes") <= server.metric("cache_budget_bytes")
        assert len(json.loads(server.call(CHAT, {"messages": HI, "n": 4, "max_tokens": 2}).text)["choices"]) == 4
        server.process.terminate()
        assert server.process.wait(60) == 0
