"""One server for several models: their names, their loading and leaving, and what they share."""

import gc
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from support import tiny
from support.command import tokenleap
from support.hub import Hub
from support.scripted import plain
from support.serving import ASK, CHAT, HI, MESSAGES, RESPONSES, TEXT, error_of, in_pool, wait_until

from tokenleap import load_model
from tokenleap.checkpoints.checkpoint import open_checkpoint
from tokenleap.drafters import loading, pairs
from tokenleap.server.models import host, pool
from tokenleap.server.models.footprint import model_bytes

LONG = ASK | {"max_tokens": 24}
ENDLESS = {"messages": HI, "temperature": 0}
PLAIN = {"draft": "lookup", "context": 1 << 20}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    models = {name: tiny.llama(seed, max_position_embeddings=1 << 20) for seed, name in enumerate("abcd", 1)}
    return {name: tiny.save_model(root / name, model) for name, model in models.items()}


@pytest.fixture(scope="module")
def alone(folders):
    answers = {name: plain(load_model(folder), HI, 24).text for name, folder in folders.items()}
    assert len(set(answers.values())) == len(answers)
    return answers


@pytest.fixture(autouse=True)
def _quick_leaving(monkeypatch):
    """A collection is slow in a process that has imported torch. The soak checks that memory returns."""
    monkeypatch.setattr(pool, "give_back_memory", lambda: None)


@pytest.fixture
def hub(tmp_path, monkeypatch, folders):
    hub = Hub(tmp_path, monkeypatch)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    shutil.copytree(folders["a"], hub.repo, dirs_exist_ok=True)
    return hub


def room_for(count, folders):
    return (count + 0.5) * model_bytes(open_checkpoint(folders["a"]), "q8_0") / 1e9


def answer(server, name):
    return server.reply(CHAT, LONG | {"model": name})["choices"][0]["message"]["content"]


def running(server, name):
    """A request that goes on until its connection is closed."""
    connection = server.send(CHAT, ENDLESS | {"model": name})
    server.wait_for("requests_running", 1, model=name)
    return closing(connection)


def test_a_name_chooses_its_model_in_every_protocol(folders, alone):
    with in_pool(*folders.values(), engine=PLAIN) as server:
        assert [each.id for each in server.client.models.list()] == [*"abcd"]
        assert server.loaded() == set()
        assert [answer(server, name) for name in ("a", "b:latest", "C", "D:Latest")] == [*alone.values()]
        message = server.reply(MESSAGES, LONG | {"model": "b"})
        assert (message["model"], message["content"][0]["text"]) == ("b", alone["b"])
        response = server.client.responses.create(model="c", input="Hi", max_output_tokens=24, temperature=0)
        assert (response.model, response.output_text) == ("c", alone["c"])
        assert server.client.models.retrieve("d:latest").id == "d"


def test_an_unknown_name_gets_the_known_ones_and_is_never_a_path(folders, llama_folder, monkeypatch):
    monkeypatch.chdir(llama_folder.parent)
    with in_pool(folders["a"], folders["b"], engine=PLAIN) as server:
        for name in ("c", "a:q4", "a/", str(folders["a"]), str(llama_folder), llama_folder.name, "../a", "x" * 9999):
            error = error_of(server.call(CHAT, ASK | {"model": name}), 404)
            assert (error["code"], error["message"].endswith("this server has a, b")) == ("model_not_found", True)
        for path, body in [(MESSAGES, ASK), ("/api/chat", {"messages": HI}), ("/api/show", {}), ("/api/generate", {})]:
            response = server.call(path, body | {"model": "c"})
            assert (response.status, "this server has a, b" in response.text) == (404, True)
        assert error_of(server.call(CHAT, ASK))["message"] == "model is required; this server has a, b"
        assert error_of(server.call(CHAT, ASK | {"model": ["a"]}))["param"] == "model"
        assert server.loaded() == set()


def test_with_no_model_it_serves_what_list_shows_apart_from_drafts(hub, folders, alone):
    hub.place("some/draft", pairs.BUNDLED / "SmolLM2-360M-Instruct-DSpark")
    tiny.edit_config(hub.place("not/supported", folders["c"]), model_type="rwkv")
    with in_pool() as server:
        assert "has no models" in error_of(server.call(CHAT, ASK | {"model": "owner/repo"}), 404)["message"]
        snapshot = hub.place("new/one", folders["b"])
        assert answer(server, "hf.co/new/one:latest") == answer(server, None) == alone["b"]
        assert [each.id for each in server.client.models.list()] == ["new/one"]

        shutil.copy(folders["d"] / "model.safetensors", snapshot)
        server.reply("/api/tags")
        assert answer(server, "new/one") == alone["d"]
        shutil.rmtree(snapshot.parents[1])
        assert server.reply("/api/tags") == {"models": []}
        assert server.call(CHAT, ASK | {"model": "new/one"}).status == 404
    assert hub.calls == []


def test_no_request_downloads_a_draft_or_a_missing_file(hub, folders, alone, monkeypatch, caplog):
    """The hub has the universal draft, and would be asked whether the model has a template."""
    for module in (pairs, loading):
        monkeypatch.setattr(module, "UNIVERSAL", pairs.Candidate("owner/repo", lambda: "owner/repo"))
    monkeypatch.setattr(pairs, "_MIN_TARGET_BYTES", 0)
    hub.place("with/template", folders["b"])
    (hub.place("no/template", folders["c"]) / "tokenizer_config.json").unlink()
    with in_pool() as server:
        assert answer(server, "with/template") == alone["b"]
        assert server.call(TEXT, {"model": "no/template", "prompt": "a"}).status == 200
        assert server.call(CHAT, ASK | {"model": "owner/repo"}).status == 404
    assert hub.calls == []
    assert "files of owner/repo are not on disk" in caplog.text

    with in_pool(folders["b"], folders["c"]) as server:  # What the command line names is fetched at the start.
        assert "model.safetensors" in hub.calls
        hub.calls.clear()
        assert answer(server, "b") == alone["b"]
    assert hub.calls == []


def test_models_share_the_universal_draft_and_one_pool_of_threads(folders, alone, monkeypatch):
    for module in (pairs, loading):
        monkeypatch.setattr(module, "UNIVERSAL", pairs.Candidate("small", lambda: folders["d"]))
    monkeypatch.setattr(pairs, "_MIN_TARGET_BYTES", 0)
    built, build = [], loading.build_model
    monkeypatch.setattr(loading, "build_model", lambda *given: built.append(given[0].name) or build(*given))
    # The budget holds two models and one copy of the draft.
    with in_pool(*folders.values(), engine={"schedule": "chain"}, memory_gb=room_for(3, folders)) as server:
        with ThreadPoolExecutor(2) as clients:
            assert [*clients.map(lambda name: answer(server, name), "ab")] == [alone["a"], alone["b"]]
        assert (built, server.loaded()) == (["d"], {"a", "b"})
        assert server.metric("drafted_tokens_total", drafter="model") > 0
        assert len({core._loop.ctx.runtime for core in server.models_host._cores.values()}) == 1


def test_the_least_recently_used_model_leaves_and_nothing_holds_on_to_it(folders, alone):
    with in_pool(*folders.values(), engine=PLAIN, memory_gb=room_for(2, folders)) as server:
        server.reply(RESPONSES, {"model": "a", "input": "Hi", "max_output_tokens": 9})
        server.reply(CHAT, ASK | {"model": "a", "response_format": {"type": "json_object"}})
        (core,) = server.models_host._cores.values()
        parts = [weakref.ref(each) for each in (core, core.target, core.target.network, core.model.tokenizer)]
        del core
        for name, expected in zip("bacbdd", ["ab", "ab", "ac", "bc", "bd", "bd"], strict=True):
            assert (answer(server, name), server.loaded()) == (alone[name], set(expected))
        gc.collect()
        assert [each() for each in parts] == [None] * 4


def test_no_model_leaves_while_it_has_a_request(folders, alone):
    with in_pool(*folders.values(), engine=PLAIN, memory_gb=room_for(2, folders)) as server:
        with ThreadPoolExecutor(1) as client, running(server, "a"):
            assert answer(server, "b") == alone["b"]
            assert (answer(server, "c"), server.loaded()) == (alone["c"], {"a", "c"})
            assert server.reply("/api/generate", {"model": "a", "keep_alive": 0})["done_reason"] == "unload"
            with running(server, "c"):
                waiting = client.submit(answer, server, "d")
                server.wait_for("models_waiting", 1)
                assert server.call("/tokenize", {"model": "c", "content": "a"}).status == 200
                assert (waiting.done(), server.loaded()) == (False, {"a", "c"})
            assert (waiting.result(), server.loaded()) == (alone["d"], {"a", "d"})
        wait_until(server.loaded, {"d"})


def test_busy_models_do_not_keep_another_out_for_ever(folders, alone, monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE_SECONDS", 0)
    with (
        in_pool(*folders.values(), engine=PLAIN, memory_gb=room_for(2, folders), parallel=1) as server,
        ExitStack() as stack,
    ):
        first, second = stack.enter_context(running(server, "a")), server.send(CHAT, ENDLESS | {"model": "a"})
        server.wait_for("requests_waiting", 1)
        with running(server, "b"):
            other = stack.enter_context(closing(server.send(CHAT, LONG | {"model": "c"})))
            server.wait_for("models_waiting", 1)
            stack.enter_context(closing(server.send(CHAT, ENDLESS | {"model": "a"})))
            server.wait_for("requests_awaiting_a_model", 2)
            second.close()
            server.wait_for("requests_waiting", 0)
            first.close()  # If the third request for its model had been let in, that would never end.
            assert json.load(other.getresponse())["choices"][0]["message"]["content"] == alone["c"]
            server.wait_for("requests_running", 1, model="a")


def test_a_model_that_is_loading_holds_up_no_other(folders, alone, monkeypatch):
    may_end, build = threading.Event(), host.build_model

    def slowly(checkpoint, *others):
        assert checkpoint.name != "b" or may_end.wait(60)
        return build(checkpoint, *others)

    monkeypatch.setattr(host, "build_model", slowly)
    with in_pool(*folders.values(), engine=PLAIN, parallel=1, queue=1) as server, ThreadPoolExecutor(1) as client:
        assert answer(server, "a") == alone["a"]
        waiting = client.submit(answer, server, "b")
        with closing(server.send(CHAT, LONG | {"model": "b"})):
            server.wait_for("requests_awaiting_a_model", 2)
            assert server.call(CHAT, LONG | {"model": "b"}).status == 429  # Its queue is full, and no other's is.
            assert (answer(server, "a"), answer(server, "c")) == (alone["a"], alone["c"])
        server.wait_for("requests_awaiting_a_model", 1)  # A client that gives up does not stop the loading.
        may_end.set()
        assert waiting.result() == alone["b"]


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_a_model_that_fails_to_load_costs_only_its_own_requests(folders, alone, tmp_path, file):
    broken = shutil.copytree(folders["b"], tmp_path / "b")
    with in_pool(folders["a"], broken, engine=PLAIN, memory_gb=room_for(1, folders)) as server:
        (broken / file).write_bytes((broken / file).read_bytes()[:-99])
        assert answer(server, "a") == alone["a"]
        error = error_of(server.call(CHAT, ASK | {"model": "b"}), 500)
        assert (error["code"], error["message"].startswith("b cannot be loaded: ")) == ("load_failed", True)
        assert (server.loaded(), server.call("/health").status) == ({"a"}, 200)
        shutil.copy(folders["b"] / file, broken)
        assert answer(server, "b") == alone["b"]


def test_running_out_of_memory_or_budget_fails_one_load(folders, alone, monkeypatch):
    with in_pool(folders["a"], folders["b"], engine=PLAIN, memory_gb=room_for(0, folders)) as server:
        assert "--memory-gb allows" in error_of(server.call(CHAT, ASK | {"model": "a"}), 500)["message"]
    with in_pool(folders["a"], folders["b"], engine=PLAIN) as server, running(server, "a"):
        with monkeypatch.context() as patched:
            patched.setattr(host, "build_model", lambda *given: bytearray(1 << 62))
            assert "not enough memory" in error_of(server.call(CHAT, ASK | {"model": "b"}), 500)["message"]
        assert (answer(server, "b"), server.metric("requests_running", model="a")) == (alone["b"], 1)


def test_a_model_whose_engine_stops_is_loaded_again_and_the_others_go_on(folders, alone):
    with in_pool(folders["a"], folders["b"], engine=PLAIN) as server:
        answer(server, "b")
        (core,) = server.models_host._cores.values()
        core.step = lambda: 1 / 0
        with running(server, "a"):
            assert error_of(server.call(CHAT, ASK | {"model": "b"}), 503)["code"] == "engine_stopped"
            assert (answer(server, "b"), server.metric("requests_running", model="a")) == (alone["b"], 1)


def test_other_programs_can_leave_room_for_fewer_models(folders, alone, monkeypatch):
    with in_pool(*folders.values(), engine=PLAIN) as server:
        assert (answer(server, "a"), answer(server, "b")) == (alone["a"], alone["b"])
        monkeypatch.setattr(
            server.models_host, "memory", lambda: (1 << 40, (2.5 - len(server.models_host._cores)) * size)
        )
        size = model_bytes(open_checkpoint(folders["a"]), "q8_0")
        assert (answer(server, "c"), server.loaded()) == (alone["c"], {"b", "c"})


def cached(server, name, text, headers=None):
    reply = server.reply(TEXT, {"model": name, "prompt": text, "max_tokens": 1}, headers)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_prefixes_stay_apart_by_model_and_by_key_and_share_one_budget(folders):
    texts = [tiny.some_tokens(200, seed) for seed in range(3)]
    with in_pool(folders["a"], folders["b"], engine=PLAIN) as server:
        assert [cached(server, name, texts[0]) for name in "ab"] == [0, 0]
        block = server.metric("cache_allocated_bytes", model="a")
        assert [cached(server, name, texts[0]) for name in "ab"] == [192, 192]
        assert cached(server, "a", texts[0], {"x-api-key": "another"}) == 0
    with in_pool(folders["a"], folders["b"], engine=PLAIN, cache_gb=3.5 * block / 1e9) as server:
        for name, text in [("a", texts[0]), ("a", texts[1]), ("b", texts[0]), ("b", texts[1]), ("b", texts[2])]:
            cached(server, name, text)
            assert server.metric("cache_allocated_bytes") <= 3.5 * block
        assert [server.metric("cache_slots", model=name) for name in "ab"] == [0, 3]  # The oldest texts have gone.


def test_deleting_a_response_erases_its_text_after_its_model_has_left(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLEAP_HOME", str(tmp_path))
    engine = PLAIN | {"persist_cache": True}
    with in_pool(folders["a"], folders["b"], engine=engine, memory_gb=room_for(1, folders)) as server:
        stored = server.client.responses.create(model="a", input="secret " * 90, max_output_tokens=4)
        on_disk, following = set(tmp_path.rglob("*.block")), {"previous_response_id": stored.id, "store": False}
        again = server.client.responses.create(model="b", input="Hi", max_output_tokens=1, **following)
        assert (again.usage.input_tokens > stored.usage.input_tokens, server.loaded()) == (True, {"b"})
        server.client.responses.delete(stored.id)
        assert len(on_disk) > 1 >= sum(path.exists() for path in on_disk)  # The opening may stay.


def test_keep_alive_unloads_an_idle_model(folders):
    with in_pool(*folders.values(), engine=PLAIN) as server:
        assert server.reply("/api/chat", {"model": "a"})["done_reason"] == "load"
        server.reply("/api/generate", {"model": "b", "keep_alive": "1h30m"})
        server.reply("/api/generate", {"model": "c", "keep_alive": "50ms"})
        server.lines("/api/generate", {"model": "d", "prompt": "Hi", "options": {"num_predict": 3}, "keep_alive": 0})
        wait_until(server.loaded, {"a", "b"})
        assert server.reply("/api/chat", {"model": "a", "messages": [], "keep_alive": "0s"})["done_reason"] == "unload"
        assert server.loaded() == {"b"}
    with in_pool(*folders.values(), engine=PLAIN, keep_alive=0.05) as server:
        server.reply("/api/generate", {"model": "a", "keep_alive": -1})
        answer(server, "b")
        wait_until(server.loaded, {"a"})


@pytest.mark.slow
def test_flags_that_do_not_fit_the_models_are_refused(folders, tmp_path):
    a, b = folders["a"], folders["b"]
    for arguments, message in [
        ([a, b, "--alias", "x"], "--alias is for one model"),
        ([a, "--memory-gb", 2], "--memory-gb needs"),
        ([a, b, "--allow-pull"], "--allow-pull needs"),
        (["--keep-alive", "soon"], "--keep-alive must be"),
        ([a, shutil.copytree(a, tmp_path / "A")], "two of the models have the name a"),
        ([a, tmp_path / "absent"], "no such file"),
    ]:
        assert message in tokenleap("serve", *arguments, "--port", 0, status=1)[1].splitlines()[-1]
