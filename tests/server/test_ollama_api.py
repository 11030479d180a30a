"""ollama's routes, against the Python API and the shapes that ollama's own types have."""

import json
import math
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from urllib.parse import unquote

import pytest
from support import tiny
from support.batches import on_each_job
from support.dialects import CALLS, FAMILIES, TOOLS, Family, Speaker, calls_text, stand_in_template, with_template
from support.gguf_files import convert_llama
from support.hub import Hub
from support.ollama_store import store
from support.scripted import plain
from support.serving import HI, engine_of, in_pool, in_thread

from tokenleap import Engine, Sampling
from tokenleap.server import answering
from tokenleap.server.durations import seconds_in

CHAT, GENERATE = "/api/chat", "/api/generate"
GREEDY = {"options": {"temperature": 0, "num_predict": 12}}
WHOLE = GREEDY | {"stream": False}
QWEN = FAMILIES["qwen3"]
TIMES = ("load_duration", "prompt_eval_duration", "eval_duration")


def said(role, content):
    return {"role": role, "content": content}


def serving(target):
    """The server has the `prompts` that it was given, and a `speaker`."""
    speaker = Speaker(engine := engine_of(target, batch=512))
    with in_thread(engine) as server:
        server.speaker, server.prompts, server.encode = speaker, [], engine.encode
        on_each_job(server.core, lambda requests: server.prompts.extend(list(each.tokens) for each in requests))
        yield server


@pytest.fixture(scope="module")
def server(target):
    yield from serving(target)


@pytest.fixture(scope="module")
def thinker(padded_target):
    yield from serving(with_template(padded_target, QWEN, stand_in_template(QWEN)))


def refusal(response, status=400):
    assert response.status == status, response.text
    (message,) = json.loads(response.text).values()
    assert response.text == json.dumps({"error": message})
    return message


@pytest.mark.parametrize(
    ("path", "body", "text"),
    [
        (CHAT, {"messages": HI}, lambda each: each["message"]["content"]),
        (GENERATE, {"prompt": "Hi"}, lambda each: each["response"]),
    ],
)
def test_an_answer_is_the_engines_and_is_streamed_by_default(server, target, path, body, text):
    sampling = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.3, "seed": 7}
    body, expected = (
        body | {"model": "any:7b", "options": sampling | {"num_predict": 30}},
        plain(target, HI, 30, Sampling(**sampling)),
    )
    *pieces, last = server.lines(path, body)
    whole = server.reply(path, body | {"stream": False})
    assert ("".join(map(text, pieces)), text(last), text(whole)) == (expected.text, "", expected.text)
    assert [each["done"] for each in pieces] == [False] * len(pieces)
    for end in (last, whole):
        assert (end["model"], end["done"], end["done_reason"]) == ("any:7b", True, "length")
        assert (end["prompt_eval_count"], end["eval_count"]) == (expected.stats.prompt_tokens, 30)
        assert all(type(end[name]) is int and 0 < end[name] < end["total_duration"] for name in TIMES)
        assert datetime.fromisoformat(end["created_at"]).tzinfo == UTC


def test_options_stop_an_answer_and_those_without_effect_are_named(server, target):
    text = plain(target, HI, 12).text
    options = {"temperature": 0, "stop": [text[-2:]], "num_ctx": 16, "num_gpu": 1, "mirostat": 2, "top_k": None}
    response = server.call(CHAT, {"messages": HI, "stream": False, "options": options, "seed": 1})
    reply = json.loads(response.text)
    assert (reply["message"]["content"], reply["done_reason"]) == (text.partition(text[-2:])[0], "stop")
    assert set(response.headers["X-Tokenleap-Ignored"].split(", ")) == {"options.mirostat", "seed"}
    assert "X-Tokenleap-Warning" not in response.headers
    larger = server.call(CHAT, {"messages": HI, "options": {"num_ctx": 1025, "num_predict": 1}})
    assert "--context" in larger.headers["X-Tokenleap-Warning"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, b"", "not valid JSON"),
        (CHAT, {"messages": HI, "format": "yaml"}, 'format must be "json" or a JSON Schema'),
        (CHAT, {"messages": HI, "think": "very"}, "think must be true, false, or one of"),
        (CHAT, {"messages": HI, "think": True, "model": "m"}, '"m" does not support thinking'),
        (CHAT, {"messages": HI, "keep_alive": "5 minutes"}, "keep_alive must be a number of seconds"),
        (CHAT, {"messages": HI, "options": {"temperature": "hot"}}, "options.temperature must be"),
        (CHAT, {"messages": HI, "cache_salt": "s"}, "cache_salt is not supported"),
        (CHAT, {"messages": [HI[0] | {"images": ["AA=="]}]}, "has an image"),
        (GENERATE, {"prompt": "a", "images": ["AA=="]}, "has an image"),
        (GENERATE, {"prompt": "a", "images": ["AA=="], "raw": True}, "has an image"),
        (GENERATE, {"prompt": "a", "raw": True, "system": "s"}, "raw mode does not support"),
        (GENERATE, {"prompt": "a", "template": "{{ .System }}"}, "template is not supported"),
        (GENERATE, {"prompt": "a", "suffix": "b"}, "no tokens for filling in the middle"),
        (GENERATE, {"prompt": "a", "context": [1, 2]}, "context is not one that this server gave"),
        (GENERATE, {"prompt": "a", "context": [-1, tiny.VOCAB]}, "context is not one that this server gave"),
        (GENERATE, {"prompt": "x" * 1024}, "the input length exceeds the context length"),
    ],
)
def test_errors_have_ollamas_shape(server, path, body, words):
    assert words in refusal(server.call(path, body))


def test_an_error_in_a_stream_is_its_last_line_and_a_pause_sends_empty_pieces(target, monkeypatch):
    monkeypatch.setattr(answering, "KEEP_ALIVE_SECONDS", 0.01)
    speaker = Speaker(engine := engine_of(target, "none"))
    speaker.script, speaker.may_end.wait = "Hi", lambda seconds: (wait(seconds), 1 / 0)
    wait = (release := type(speaker.may_end)()).wait
    with in_thread(engine) as server:
        response, texts = server.send(CHAT, {"messages": HI}).getresponse(), [""]
        while "".join(texts) != "Hi" or texts[-1]:
            texts.append(json.loads(response.readline())["message"]["content"])
        release.set()
        assert json.loads(response.readlines()[-1]) == {"error": "the request failed with ZeroDivisionError"}


@pytest.mark.parametrize("form", ["json", {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}])
def test_format_binds_the_answer(server, target, form):
    expected = plain(target, HI, 12, schema={"type": "object"} if form == "json" else form).text
    assert server.reply(CHAT, WHOLE | {"messages": HI, "format": form})["message"]["content"] == expected
    assert server.reply(GENERATE, WHOLE | {"prompt": "Hi", "format": form})["response"] == expected
    assert server.reply(GENERATE, WHOLE | {"prompt": "Hi", "format": ""})["response"] != expected


def test_logprobs_are_the_engines(server, target):
    body, expected = {"messages": HI, "logprobs": True, "top_logprobs": 2}, plain(target, HI, 12, logprobs=2).logprobs
    streamed = [each for line in server.lines(CHAT, GREEDY | body) for each in line.get("logprobs", ())]
    assert streamed == server.reply(CHAT, WHOLE | body)["logprobs"]
    assert [each["logprob"] for each in streamed] == pytest.approx([each.logprob for each in expected])
    assert [bytes(each["bytes"]) for each in streamed] == [target.tokenizer.piece(each.token) for each in expected]
    assert {len(each["top_logprobs"]) for each in streamed} == {2}


def test_thinking_and_calls_come_apart_and_go_back_as_they_came(thinker):
    thinker.speaker.script = f"<think>\nLet me see.\n</think>\n\n{calls_text(QWEN, CALLS)[1]}"
    body = {"messages": HI, "tools": TOOLS, "think": "high"}
    reply, lines = thinker.reply(CHAT, body | {"stream": False}), thinker.lines(CHAT, body)
    message, expected = reply["message"], [{"index": i, "name": n, "arguments": a} for i, (n, a) in enumerate(CALLS)]
    assert (message["thinking"], message["content"], reply["done_reason"]) == ("Let me see.", "", "stop")
    assert [call["function"] for call in message["tool_calls"]] == expected
    assert [call["function"] for line in lines for call in line["message"].get("tool_calls", ())] == expected
    assert "".join(line["message"].get("thinking", "") for line in lines) == "Let me see."

    # The Python client drops the calls' ids, so a result finds its call by name.
    bare = message | {"tool_calls": [{"function": call["function"]} for call in message["tool_calls"]]}
    results = [said("tool", "Noon") | {"tool_name": "now"}, said("tool", "Rain") | {"tool_name": "weather"}]
    thinker.reply(CHAT, body | WHOLE | {"messages": [*HI, bare, *results], "think": False})
    ids = [{"tool_call_id": call["id"]} for call in reversed(message["tool_calls"])]
    same = [*HI, message, *(said("tool", each["content"]) | id for each, id in zip(results, ids, strict=True))]
    assert thinker.prompts[-1] == thinker.encode(same, tools=TOOLS, think=False)

    thinker.speaker.script = "<think>\nHm.\n</think>\n\nYes."
    reply = thinker.reply(GENERATE, {"prompt": "Hi", "stream": False})
    assert (reply["thinking"], reply["response"]) == ("Hm.", "Yes.")


def test_tools_as_the_go_and_python_clients_write_them(thinker):
    def tools(*schemas):
        return [
            {"type": "function", "function": {"name": n, "parameters": s}} for n, s in zip("fg", schemas, strict=True)
        ]

    sent = tools({"type": "", "properties": None}, {"properties": {"a": {"type": "string, integer"}}})
    thinker.reply(CHAT, WHOLE | {"messages": HI, "tools": sent})
    meant = tools({}, {"properties": {"a": {"type": ["integer", "string"]}}})
    assert thinker.prompts[-1] == thinker.encode(HI, tools=meant)


def test_generate_takes_raw_text_a_suffix_and_its_own_context(server, target, padded_target):
    for how in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        reply = server.reply(GENERATE, WHOLE | how | {"prompt": "Once<|im_end|>"})
        assert (reply["response"], "context" in reply) == (plain(target, "Once<|im_end|>", 12).text, False)

    first = server.reply(GENERATE, WHOLE | {"prompt": " Grüß<|im_end|>", "system": "Be brief."})
    second = server.lines(GENERATE, GREEDY | {"prompt": "More", "context": first["context"]})
    chat = [said("user", " Grüß<|im_end|>"), said("assistant", first["response"]), said("user", "More")]
    assert server.prompts[-1] == server.encode([said("system", "Be brief."), *chat])
    server.reply(GENERATE, WHOLE | {"prompt": "End", "system": "Other", "context": second[-1]["context"]})
    chat += [said("assistant", "".join(each["response"] for each in second)), said("user", "End")]
    assert server.prompts[-1] == server.encode([said("system", "Other"), *chat])

    markers = Family(None, None, "", "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>")
    for coder in serving(model := with_template(padded_target, markers, tiny.TEMPLATE)):
        coder.reply(GENERATE, WHOLE | {"prompt": "f(", "suffix": ")"})
        assert model.tokenizer.decode(coder.prompts[0]) == "<|fim_prefix|>f(<|fim_suffix|>)<|fim_middle|>"
        assert coder.reply("/api/show", {})["capabilities"] == ["completion", "tools", "insert"]
    for base in serving(replace(target, template=None)):
        assert base.reply(GENERATE, WHOLE | {"prompt": "Once"})["response"] == plain(target, "Once", 12).text


def test_a_last_message_of_the_assistant_is_continued(server, target):
    server.reply(CHAT, WHOLE | {"messages": [*HI, said("assistant", "Hel")]})
    assert target.tokenizer.decode(server.prompts[-1]) == target.template.render(HI) + "Hel"


def test_a_long_chat_loses_its_oldest_turns_in_lots_and_says_so(server):
    system, turns, first_kept = said("system", "Be brief."), [], []
    for number in range(24):
        turns += [said("user", f"{number:03}? " * 8)]
        body = {"messages": [system, *turns], "stream": False, "options": {"num_predict": 200, "stop": [*"aeiou"]}}
        response = server.call(CHAT, body)
        start = next(
            i
            for i in range(0, len(turns), 2)
            if len(turns) - i < 20 and server.encode([system, *turns[i:]]) == server.prompts[-1]
        )
        assert len(server.prompts[-1]) <= 1024 - 128
        assert ("oldest messages are left out" in unquote(response.headers.get("X-Tokenleap-Warning", ""))) == (
            start > 0
        )
        first_kept.append(start)
        turns += [said("assistant", f"{number:03}! " * 8)]
    assert first_kept[:8] == [0] * 8
    assert [len([*run]) for start, run in groupby(first_kept) if start][:-1] == [
        7,
        7,
    ]  # Each cut lasts, as its prefix does.
    assert "exceeds the context length" in refusal(server.call(CHAT, body | {"truncate": False}))
    assert "exceeds the context length" in refusal(server.call(CHAT, {"messages": [*turns, said("user", "x" * 1024)]}))


def test_a_long_tool_loop_keeps_its_question_and_no_result_without_its_call(server, target):
    def step(number):
        call = {"function": {"name": "now", "arguments": {"n": number}}}
        return [{"role": "assistant", "tool_calls": [call]}, said("tool", f"{number}." * 60)]

    messages = [said("user", "Earlier"), said("assistant", "Yes"), *HI, *(each for n in range(8) for each in step(n))]
    server.reply(CHAT, WHOLE | {"messages": messages})
    kept = [n for n in range(8) if f"{n}.{n}." in target.tokenizer.decode(server.prompts[-1])]
    assert 0 < kept[0] < kept[-1] == 7
    assert server.prompts[-1] == server.encode([*HI, *(each for n in kept for each in step(n))])


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (0, 0),
        ("0", 0),
        (1.5, 1.5),
        ("300", 300),
        ("5m", 300),
        ("1h30m", 5400),
        ("1.5h", 5400),
        ("2m250ms", 120.25),
        (-1, math.inf),
        ("-1m", math.inf),
        (10**400, math.inf),
    ],
)
def test_durations_are_read_as_go_reads_them(given, seconds):
    assert seconds_in(given) == seconds


def test_clients_recognise_the_server(server, llama_folder):
    assert [server.call("/", headers=accept).text for accept in ({}, {"Accept": "*/*"})] == ["Ollama is running"] * 2
    assert server.call("/", headers={"Accept": "text/html,*/*;q=0.8"}).text.startswith("<!doctype html>")
    assert [server.call(path, method="HEAD").status for path in ("/", "/api/tags", "/api/version")] == [200] * 3
    assert server.reply("/api/version") == {"version": "0.32.15"}
    assert "POST /api/chat" in refusal(server.call("/api/me", {}), 404)
    assert "does not make" in refusal(server.call("/api/create", {}), 501)
    (listed,), (running,) = server.reply("/api/tags")["models"], server.reply("/api/ps")["models"]
    assert listed["name"] == listed["model"] == running["name"] == "tiny llama:latest"
    assert listed["size"] == 4 * tiny.llama().num_parameters()
    assert datetime.fromisoformat(listed["modified_at"]).timestamp() == pytest.approx(
        (llama_folder / "model.safetensors").stat().st_mtime, abs=1
    )
    assert (running["context_length"], running["size_vram"], int(running["expires_at"][:4]) > 2200) == (1024, 0, True)
    stays = server.call(GENERATE, {"keep_alive": 0})
    assert "keeps it loaded" in stays.headers["X-Tokenleap-Warning"]


@pytest.fixture
def hub(tmp_path, monkeypatch, llama_folder):
    hub = Hub(tmp_path, monkeypatch)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    shutil.copytree(llama_folder, hub.repo, dirs_exist_ok=True)
    return hub


def test_show_describes_a_model_without_loading_it_and_its_modelfile_applies(hub, llama_folder, tmp_path):
    convert_llama(llama_folder, file := tmp_path / "m.gguf", "Q8_0")
    parameters = {"temperature": 0, "num_ctx": 512, "num_predict": 5, "stop": ['"'], "repeat_penalty": 1.5}
    store(tmp_path / "ollama", "mine/7b", model=file.read_bytes(), params=parameters, system="Be brief.")
    (hub.place("a/thinker", llama_folder) / "chat_template.jinja").write_text(stand_in_template(QWEN))
    with in_pool() as server:
        shown, thinking = (
            server.reply("/api/show", {"name": "mine:7b", "model": ""}),
            server.reply("/api/show", {"model": "a/thinker"}),
        )
        assert (shown["capabilities"], thinking["capabilities"]) == (
            ["completion", "tools"],
            ["completion", "tools", "thinking"],
        )
        assert {each["name"]: each["capabilities"] for each in server.reply("/api/tags")["models"]} == {
            "mine:7b": shown["capabilities"],
            "a/thinker:latest": thinking["capabilities"],
        }
        for each, context in ((shown, 512), (thinking, 1024)):
            info = each["model_info"]
            assert (info[f"{info['general.architecture']}.context_length"], info["llama.embedding_length"]) == (
                context,
                64,
            )
            assert info["general.parameter_count"] == tiny.llama().num_parameters()
        assert (shown["details"]["format"], shown["details"]["quantization_level"], shown["system"]) == (
            "gguf",
            "Q8_0",
            "Be brief.",
        )
        values = {name: json.loads(value) for name, value in map(str.split, shown["parameters"].splitlines())}
        assert values.items() >= (parameters | {"stop": '"'}).items()
        assert server.loaded() == set()

        reply = server.reply(CHAT, {"model": "MINE:7b", "messages": HI, "stream": False})
        assert reply["message"]["content"] == Engine.load("mine:7b", threads=1).generate(HI).text
        assert reply["eval_count"] <= 5
        assert refusal(server.call(CHAT, {"model": "mine", "messages": HI}), 404).startswith("model 'mine' not found")


def test_pull_and_delete_are_refused_with_the_command_to_type(hub, llama_folder):
    snapshot = hub.place("a/b", llama_folder)
    with in_pool() as server:
        assert "run tokenleap pull owner/repo, or" in refusal(server.call("/api/pull", {"model": "owner/repo"}), 403)
        assert "run ollama pull 'qwen3; ls'," in refusal(server.call("/api/pull", {"model": "qwen3; ls"}), 403)
        assert "run tokenleap rm a/b, or" in refusal(
            server.call("/api/delete", {"model": "a/b:latest"}, method="DELETE"), 403
        )
    assert (hub.calls, snapshot.exists()) == ([], True)


def test_with_their_flags_pull_and_delete_change_what_is_served(hub, llama_folder, target, tmp_path, monkeypatch):
    def delete(name):
        return server.call("/api/delete", {"model": name}, method="DELETE")

    convert_llama(llama_folder, file := tmp_path / "m-Q8_0.gguf", "Q8_0")
    store(tmp_path / "ollama", "mine/latest", model=file.read_bytes())
    shutil.copy(file, both := hub.place("two/models", llama_folder))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama_folder, tmp_path / "local/folder")
    with in_pool(allow_pull=True, allow_delete=True) as server:
        assert "ollama pull" in refusal(server.call("/api/pull", {"model": str(llama_folder)}))
        assert "fetching it from the hub failed" in server.lines("/api/pull", {"model": "local/folder"})[-1]["error"]
        first, *_, progress, last = server.lines("/api/pull", {"model": "hf.co/owner/repo"})
        assert (first, last) == ({"status": "pulling manifest"}, {"status": "success"})
        assert progress["completed"] == progress["total"] == (llama_folder / "model.safetensors").stat().st_size
        assert server.reply("/api/pull", {"model": "owner/repo", "stream": False}) == last
        assert (
            server.reply(CHAT, WHOLE | {"model": "owner/repo", "messages": HI})["message"]["content"]
            == plain(target, HI, 12).text
        )

        assert (delete("owner/repo:latest").status, hub.cache.exists(), server.loaded()) == (200, False, set())
        assert [delete(name).status for name in ("owner/repo", "local/folder", "two/models")] == [404, 404, 409]
        assert "run ollama rm mine:latest," in refusal(delete("mine"), 403)
        (both / "model.safetensors").unlink()
        assert server.reply("/api/show", {"model": "hf.co/two/models:latest"})["details"]["format"] == "gguf"
        assert [delete(name).status for name in ("two/models:Q8_0", "two/models")] == [200, 404]
        assert [each["name"] for each in server.reply("/api/tags")["models"]] == ["mine:latest"]
