"""Two replicas of a real model on Ray Serve, one on each host, against `tokenleap serve`. The tests share a cluster."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hosts import ADDRESSES, PATIENCE, kill_all, log_of, processes, ray_cluster, serve, start_node, wait_for_replicas
from support.replicas import PROTOCOLS, asking, by_choice, comparable
from support.serving import CHAT, MESSAGES, RESPONSES, TEXT, Server, events_in, in_process, wait_until

from tokenleap import Engine, Sampling
from tokenleap.server.body import MAX_BYTES
from tokenleap.server.routes import BODIES

KEY = "the-key"
REPLICA = "ray::ServeReplica:default:Replica"
NO_END = {"logit_bias": {"0": -100, "2": -100}}  # SmolLM2's end tokens, so that an answer has all of `max_tokens`
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
FORCED_CALLS = {
    CHAT: {"tools": [{"type": "function", "function": {"name": "f", "parameters": CITY}}], "tool_choice": "required"}
    | {"parallel_tool_calls": False},
    RESPONSES: {"tools": [{"type": "function", "name": "f", "parameters": CITY}], "tool_choice": "required"}
    | {"parallel_tool_calls": False},
    MESSAGES: {"tools": [{"name": "f", "input_schema": CITY}], "tool_choice": {"type": "tool", "name": "f"}},
}
TOPICS = ["rivers", "chess", "bread", "comets", "violins", "glaciers", "bees", "trains", "maps", "tea", "owls", "glass"]


@pytest.fixture(scope="module")
def arguments(smollm_folder):
    return {"model": smollm_folder, "draft": "lookup", "context": 2048, "alias": "smol"}


@pytest.fixture(scope="module")
def single(arguments):
    with in_process(arguments["model"], "--draft=none", "--context=2048", "--alias=smol") as server:
        yield server


@pytest.fixture(scope="module")
def running(arguments, single):
    with ray_cluster(**arguments, replicas=2, threads=1, api_key=KEY) as server:
        yield server


@pytest.fixture
def cluster(running):
    wait_for_replicas(running, 2)
    assert [len(processes(host, REPLICA)) for host in ADDRESSES] == [1, 1]
    return running


def test_1_answers_equal_one_servers(cluster, single):
    def answers(server, path, body):
        """Without drafts each event has one token, so that streams can be compared event by event."""
        return comparable([server.reply(path, body), by_choice(server.events(path, body | {"draft": "none"}))])

    variants = [{"temperature": 0}, {"temperature": 1.0, "repeat_penalty": 1.2}, {"stop": [" the", "."]}]
    cases = [(path, fields) for path in PROTOCOLS for fields in (*variants, FORCED_CALLS[path] | {"max_tokens": 60})]
    cases += [(CHAT, {"n": 2, "logprobs": True, "top_logprobs": 3}), (TEXT, {"echo": True, "logprobs": 1})]
    bodies = [asking(path, "Describe a café in Zürich.", **{"max_tokens": 20, "seed": 3} | own) for path, own in cases]
    with ThreadPoolExecutor(8) as pool:
        ours, theirs = (
            [pool.submit(answers, server, path, body) for (path, _), body in zip(cases, bodies, strict=True)]
            for server in (cluster, single)
        )
        for case, own, reference in zip(cases, ours, theirs, strict=True):
            assert own.result() == reference.result(), case
    print(f"{2 * len(cases)} of {2 * len(cases)} answers, half of them streamed, are equal in every field")


def test_the_other_routes_the_key_and_the_guards(cluster, single):
    queries = {
        "/tokenize": {"content": "Zürich"},
        "/detokenize": {"tokens": [70, 80]},
        "/infill": {"input_prefix": "a"},
    }
    queries |= {f"{MESSAGES}/count_tokens": asking(MESSAGES, "Hi"), CHAT: asking(CHAT, "long " * 3000)}
    queries |= {TEXT: b"{", RESPONSES: b" " * (MAX_BYTES + 1), MESSAGES: {}}
    queries |= {"/apply-template": {"messages": [{"role": "user", "content": "Hi"}]}, "/api/show": {"model": "smol"}}
    queries |= {path: {"model": "smol", "input": "a"} for path in ["/v1/embeddings", "/api/embed"]}
    queries |= {path: {"query": "a", "documents": ["b"]} for path in ["/v1/rerank", "/v1/reranking"]}
    queries |= {path: {"model": "smol"} for path in ["/api/pull", "/api/delete"]}
    queries |= {"/api/embeddings": {"model": "smol", "prompt": "a"}}
    ollama = {"model": "smol", "stream": False, "options": {"temperature": 0, "num_predict": 8}}
    timed = {  # These replies have durations, so only their texts are compared.
        "/api/chat": (ollama | {"messages": [{"role": "user", "content": "Hi"}]}, "message"),
        "/api/generate": (ollama | {"prompt": "Hi"}, "response"),
        "/completion": ({"prompt": "One, two,", "temperature": 0, "n_predict": 8}, "content"),
    }
    assert queries.keys() | timed.keys() == BODIES.keys()
    for path, (body, field) in timed.items():
        assert cluster.reply(path, body)[field] == single.reply(path, body)[field], path
    for path, body in (queries | dict.fromkeys(["/", "/page.js", "/health", "/openapi.json", "/nowhere"])).items():
        ours, theirs = (server.call(path, body) for server in (cluster, single))
        assert (ours.status, ours.text) == (theirs.status, theirs.text), path
    assert cluster.reply("/v1/models/smol")["context_length"] == 2048

    stranger = Server(cluster.port, host=cluster.host)
    assert [stranger.call(path).status for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
    assert cluster.call("/v1/models", headers={"host": "other.example"}).status == 403
    assert cluster.call("/v1/models", headers={"origin": "http://other.example"}).status == 403


def test_a_client_that_leaves_stops_its_replicas_work(cluster):
    """Its choices would keep a replica busy for 250,000 tokens."""
    before = cluster.metric("answers_total", reason="cancelled")
    body = asking(CHAT, "Go on for ever.", n=128, stream=True, **NO_END)
    with closing(cluster.send(CHAT, body)) as connection, connection.getresponse() as response:
        response.readline()
        cluster.wait_for("requests_running", 8)
    cluster.wait_for("answers_total", before + 128, reason="cancelled")
    cluster.wait_for("requests_running", 0)


def converse(server, path, topic):
    """For each later turn, whether its replica had read all of the turn before it."""
    messages, body, found, before = [], {"max_tokens": 8, "seed": 1}, [], 0
    for text in (f"{topic.title()}: tell me something about them.", "Why?", "Say more.", "And then?", "Thanks."):
        messages.append({"role": "user", "content": text})
        reply = server.reply(path, body | ({"input": text} if path == RESPONSES else {"messages": messages}))
        usage = reply["usage"]
        if path == RESPONSES:
            body["previous_response_id"] = reply["id"]
            total, cached = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        elif path == CHAT:
            messages.append(reply["choices"][0]["message"])
            total, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        else:
            messages.append({"role": "assistant", "content": reply["content"]})
            total, cached = usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
        assert total > before
        found.append(cached >= before - 1)  # the answer may join the header's last token
        before = total
    return found[1:]


def texts_by_replica(server):
    lines = server.call("/metrics").text.splitlines()
    return dict(line.split() for line in lines if line.startswith("tokenleap_cache_slots{"))


def test_2_later_turns_reach_the_replica_that_holds_their_prefix(cluster):
    """All conversations open with the template's system message, and the replicas say what they found cached."""
    before = texts_by_replica(cluster)
    with ThreadPoolExecutor(len(TOPICS)) as pool:
        talks = pool.map(converse, [cluster] * len(TOPICS), PROTOCOLS * len(TOPICS), TOPICS)
        found = [each for talk in talks for each in talk]
    print(f"{sum(found)} of {len(found)} later turns, in {len(TOPICS)} conversations at once, found their prefix")
    assert sum(found) >= 0.9 * len(found)
    wait_until(lambda: len(texts_by_replica(cluster).items() - before.items()), 2)  # both took part


def told(events):
    """A stream's text, and its last two events, which hold the reason for its end and its counts."""
    deltas = [(data.get("choices") or [data])[0].get("delta", "") for _, data in events]
    text = "".join(each if isinstance(each, str) else each.get("content") or each.get("text", "") for each in deltas)
    scores = [each["choices"][0]["logprobs"]["content"] for _, each in events if each.get("choices")]
    return text, [score for step in scores for score in step], comparable(events[-1])


def assert_unbroken(cluster, single, harm, seed):
    """Runs eight streams, and does the `harm` once all have begun. Returns how many moved to another replica."""
    begun, failovers, length = threading.Semaphore(0), cluster.metric("failovers_total"), 96
    requests = []
    for number, (path, topic) in enumerate(zip(PROTOCOLS * 3, TOPICS[:8], strict=False)):
        fields = {"max_tokens": length, "temperature": number % 2, "seed": seed + number, "stream": True} | NO_END
        fields |= {"logprobs": True, "stream_options": {"include_usage": True}} if path == CHAT else {}
        requests.append((path, asking(path, f"{seed + number}. Write a long story about {topic}.", **fields)))

    def read(server, path, body):
        with closing(server.send(path, body)) as connection:
            lines, deltas = [], 0
            for line in connection.getresponse():
                lines.append(line.decode())
                if server is cluster and b'"delta"' in line and (deltas := deltas + 1) == 3:
                    begun.release()
            return told(events_in("".join(lines)))

    with ThreadPoolExecutor(8) as pool:
        streams = [pool.submit(read, cluster, *request) for request in requests]
        assert all(begun.acquire(timeout=PATIENCE) for _ in streams)
        harm()
        ours = [stream.result() for stream in streams]
        assert ours == list(pool.map(lambda request: read(single, *request), requests))
    assert all(len(text) > length for text, _, _ in ours)
    moved = int(cluster.metric("failovers_total") - failovers)
    print(f"8 of 8 streams of {length} tokens equal one server's; {moved} moved in the middle of their answer")
    assert moved > 0


def test_3_killing_a_replica_under_eight_streams_changes_no_token(cluster, single):
    stored = cluster.reply(RESPONSES, asking(RESPONSES, "Hi", max_tokens=4))
    (victim,) = processes("worker", REPLICA)
    assert_unbroken(cluster, single, victim.kill, 100)
    assert cluster.reply(f"{RESPONSES}/{stored['id']}") == stored
    wait_for_replicas(cluster, 2)
    assert processes("worker", REPLICA) not in ([], [victim])


def test_the_front_ends_cost_can_be_measured(cluster):
    script = Path(__file__).parents[2] / "benchmarks/front_end.py"
    command = [sys.executable, script, cluster.url, "--api-key", KEY, "--rounds=1", "--tokens=32", "--json"]
    costs = json.loads(subprocess.check_output(command))
    print("milliseconds of processor time, in one round:", costs)
    assert [name for name, cost in costs["request"].items() if cost > 0] == ["proxy", "front end"]


def test_3_losing_a_whole_host_under_eight_streams_changes_no_token(cluster, single):
    assert_unbroken(cluster, single, lambda: kill_all("worker"), 200)
    start_node("worker")
    wait_for_replicas(cluster, 2)


def test_a_config_file_replaces_the_model_and_ray_sizes_and_scales_its_replicas(running, arguments, tmp_path):
    """Two endless requests hold the first replica, so only a second one can answer the third."""
    own = arguments | {"alias": "new", "quant": "q4_0", "replicas": "1-2", "parallel": 1, "threads": 4, "api_key": KEY}
    replicas = {"name": "Replica", "ray_actor_options": {"num_cpus": 1}}
    application = {"import_path": "tokenleap.ray:app", "args": own, "deployments": [replicas]}
    config = {"proxy_location": "HeadOnly", "http_options": {"host": running.host}, "applications": [application]}
    (tmp_path / "config.yaml").write_text(json.dumps(config, default=str))
    serve("run", "--non-blocking", tmp_path / "config.yaml")
    wait_until(lambda: running.call("/v1/models/new").status, 200, PATIENCE)
    wait_for_replicas(running, 1)

    with ExitStack() as connections:
        for _ in range(2):
            connections.enter_context(closing(running.send(CHAT, asking(CHAT, "Go on for ever.", n=32, **NO_END))))
        wait_for_replicas(running, 2)
        body = asking(CHAT, "Describe a glacier.", max_tokens=24, temperature=0)
        text = running.reply(CHAT, body)["choices"][0]["message"]["content"]
    engine = Engine.load(arguments["model"], "none", quant="q4_0", threads=1)
    assert text == engine.generate(body["messages"], max_tokens=24, sampling=Sampling(temperature=0)).text
    logs = [log_of(replica) for host in ADDRESSES for replica in processes(host, REPLICA)]
    assert [re.findall(r"runs on cpu \(.*, (\d+) thread", log) for log in logs] == [["1"], ["1"]]
