"""Models by the names that people type: on the hub, in its cache, and in ollama's."""

import json
import logging
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from numpy.testing import assert_array_equal
from support import families, tiny
from support.gguf_files import convert_llama
from support.heads import Head
from support.hub import Hub
from support.passes import logits_of

from tokenleap import CheckpointError, Engine, load_model
from tokenleap.checkpoints.checkpoint import Checkpoint, open_checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.checkpoints.hub import parse_name, snapshot_holding
from tokenleap.drafters import pairs


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return Hub(tmp_path, monkeypatch)


@pytest.fixture
def quants(hub, llama_folder):
    for quant in ("Q8_0", "Q4_K_M", "F16"):
        convert_llama(llama_folder, hub.repo / f"m-{quant}.gguf", **{"general.name": quant})
    return hub


def opened(name):
    return open_checkpoint(name).config.get("general.name")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b", ("a/b", None, None)),
        ("hf.co/a/b:latest", ("a/b", None, None)),
        ("hf://a/b:q8_0", ("a/b", None, "q8_0")),
        ("https://huggingface.co/a/b.c/", ("a/b.c", None, None)),
        ("a/b@v1.0", ("a/b", "v1.0", None)),
        ("a/b@refs/pr/3:Q4_0", ("a/b", "refs/pr/3", "Q4_0")),
        ("a/b:sub/m.gguf@dev", ("a/b", "dev", "sub/m.gguf")),
        ("https://huggingface.co/a/b/tree/dev", ("a/b", "dev", None)),
        ("https://huggingface.co/a/b/tree/main/Q8_0", ("a/b", "main", "Q8_0")),
        ("huggingface.co/a/b/blob/main/config.json", ("a/b", "main", None)),
        ("https://hf.co/a/b/resolve/refs%2Fpr%2F3/x/m.gguf?download=true", ("a/b", "refs/pr/3", "x/m.gguf")),
        ("hf.co/a/b/m.gguf", ("a/b", None, "m.gguf")),
        *((text, None) for text in ["a", "a/m.gguf", "a/b/m.gguf", "a/b@../x", "https://example.com/a/b", "./a/b"]),
    ],
)
def test_what_a_name_means(text, expected):
    name = parse_name(text)
    assert (name and (name.repo, name.revision, name.gguf_choice)) == expected


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("owner/repo", "Q4_K_M"),
        ("hf.co/owner/repo:q8_0", "Q8_0"),
        ("owner/repo:M-f16.gguf", "F16"),
        ("https://huggingface.co/owner/repo/blob/main/m-Q8_0.gguf", "Q8_0"),
    ],
)
def test_the_file_is_announced_with_its_size_and_fetched_once(quants, name, quant, caplog):
    with caplog.at_level(logging.INFO, "tokenleap"):
        assert opened(name) == opened(name) == quant
    size = (quants.repo / f"m-{quant}.gguf").stat().st_size
    assert caplog.messages == [f"downloading m-{quant}.gguf from owner/repo ({size / 1e6:.1f} MB)"]
    assert quants.calls == ["list", f"m-{quant}.gguf"]


def test_with_no_quant_the_only_one_on_disk_will_do(quants):
    assert [opened(f"owner/repo{choice}") for choice in (":Q8_0", "", ":F16", "")] == ["Q8_0", "Q8_0", "F16", "Q4_K_M"]


def test_revisions_are_kept_apart(quants, llama_folder):
    first = quants.refs["main"]
    convert_llama(llama_folder, quants.commit("dev") / "m-Q8_0.gguf", **{"general.name": "dev"})
    names = ["owner/repo:F16", "owner/repo@dev:Q8_0", "owner/repo:Q8_0", f"owner/repo:Q8_0@{first}"]
    for quants.online in (True, False):
        assert list(map(opened, names)) == ["F16", "dev", "Q8_0", "Q8_0"]


def test_a_new_commit_loses_nothing_and_a_draft_comes_from_its_models_commit(quants):
    draft = "mtp-m-Q8_0.gguf"
    Head(tiny.llama(), families.reference("qwen3")).save_gguf(quants.repo / draft)
    target = load_model("owner/repo:Q8_0")
    (quants.commit() / draft).write_text("a head for other weights")
    assert "mtp" in Engine(target, threads=1).generate([1, 2], max_tokens=2).stats.by_drafter
    assert opened("owner/repo:F16") == "F16"
    quants.download("owner/repo", draft)  # as another program might
    quants.online = False
    assert opened("owner/repo:Q8_0") == "Q8_0"


def test_a_draft_that_was_fetched_alone_is_not_taken_for_the_model(quants, llama_folder):
    convert_llama(llama_folder, quants.repo / "mtp-m-Q8_0.gguf", **{"general.name": "head"})
    assert (opened("owner/repo:mtp-m-Q8_0.gguf"), opened("owner/repo:Q8_0")) == ("head", "Q8_0")


def test_a_snapshot_that_another_program_left_without_its_template_is_completed(hub, llama_folder):
    shutil.copytree(llama_folder, hub.repo, dirs_exist_ok=True)
    (hub.repo / "tokenizer_config.json").write_text("{}")
    (hub.repo / "chat_template.jinja").write_text("the first")
    for file in [*hub.repo.glob("*.json"), *hub.repo.glob("*.safetensors")]:
        hub.download("owner/repo", file.name)
    (hub.commit() / "chat_template.jinja").write_text("a later one")
    hub.online = False
    assert load_model("owner/repo").template is None
    for hub.online in (True, False):
        hub.calls.clear()
        assert load_model("owner/repo").template.source == "the first"
    assert hub.calls == []


def test_a_model_without_a_tokenizer_is_refused_before_its_weights_are_fetched(hub, llama_folder):
    shutil.copytree(llama_folder, hub.repo, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(CheckpointError, match=r"no tokenizer\.json"):
        load_model("owner/repo")
    assert not [call for call in hub.calls if call.endswith(".safetensors")]


def test_a_folder_with_gguf_files_and_a_config(llama_folder, tmp_path):
    path = convert_llama(llama_folder, tmp_path / "m.gguf")
    shutil.copy(llama_folder / "config.json", tmp_path)
    assert_array_equal(logits_of(load_model(tmp_path), [1, 2]), logits_of(load_model(path), [1, 2]))


@pytest.fixture
def pull(hub, llama_folder, tmp_path, monkeypatch):
    store = tmp_path / "ollama"
    (store / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))

    def pull(place, kinds=("model", "license")):
        digest = f"{len(list((store / 'blobs').iterdir())):064x}"
        convert_llama(llama_folder, store / "blobs" / f"sha256-{digest}", **{"general.name": place})
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"} for kind in kinds]
        (manifest := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))

    return pull


def test_a_model_that_ollama_has_pulled(pull, hub):
    places = {
        "tiny": "registry.ollama.ai/library/tiny/latest",
        "tiny:1b-q8_0": "registry.ollama.ai/library/tiny/1b-Q8_0",
        "someone/tiny:1b": "registry.ollama.ai/someone/tiny/1b",
        "hf.co/Owner/Repo:q4_0": "hf.co/Owner/Repo/Q4_0",
    }
    for place in places.values():
        pull(place)
    assert ({name: opened(name) for name in places}, hub.calls) == (places, [])
    assert Engine.load("tiny", threads=1).generate("Hi", max_tokens=2).stats.generated == 2


@pytest.mark.parametrize(
    ("name", "kinds", "message"),
    [
        ("c:b", ["model"], "no such file.*ollama"),
        ("a:b", ["model", "adapter", "adapter"], "several adapters"),
        ("a:b", [], "no GGUF file"),
    ],
)
def test_what_ollama_has_not_got_as_one_file(pull, name, kinds, message):
    pull("registry.ollama.ai/library/a/b", kinds)
    with pytest.raises(CheckpointError, match=message):
        load_model(name)


QWEN_4B = "deepseek-ai/dspark_qwen3_4b_block7"


@pytest.mark.parametrize(
    ("name", "metadata", "own", "base"),
    [
        ("Qwen/Qwen3-4B", {}, QWEN_4B, None),
        ("Qwen_Qwen3-4B-Q4_K_M.gguf", {"general.name": "Qwen3 4B"}, QWEN_4B, None),
        ("Qwen3-4B-UD-Q4_K_XL-00001-of-00002.gguf", {}, QWEN_4B, None),
        ("qwen3-4b.i1-IQ4_XS.gguf", {}, QWEN_4B, None),
        ("gpt-oss:20b", {}, "z-lab/gpt-oss-20b-DFlash", None),
        (
            "llama3.1",
            {"general.name": "Meta Llama 3.1 8B Instruct"},
            "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
            None,
        ),
        ("LFM2.5-1.2B-Instruct-BF16.gguf", {}, "LiquidAI/LFM2.5-1.2B-Instruct-DSpark", None),
        ("Qwen3-4B-Thinking-2507", {}, None, "Qwen3-4B"),
        ("Qwen3-4B-Base", {}, None, "Qwen3-4B"),
        ("qwen3:4b", {"general.name": "Qwen3 4B Thinking 2507"}, None, "Qwen3-4B"),
        ("Qwen3-4B-pirate.gguf", {"general.name": "Qwen3 4B"}, None, "Qwen3-4B"),
        ("DeepSeek-R1-0528-Qwen3-8B", {}, None, "Qwen3-8B"),
        ("checkpoint-500", {"_name_or_path": "Qwen/Qwen3-14B"}, None, "Qwen3-14B"),
        ("Qwen3.8-bf16.gguf", {}, None, None),
        ("Qwen3-1.4B", {}, None, None),
    ],
)
def test_a_pair_needs_the_whole_name(tmp_path, name, metadata, own, base):
    checkpoint = Checkpoint(
        tmp_path / Path(name).name, name, True, Config({"general.architecture": "llama"} | metadata, ""), {}
    )
    assert [each.name for each in pairs.candidates(checkpoint)][:1] == ([own] if own else [])
    assert getattr(pairs.base_models_pair(checkpoint), "target", None) == base


def test_auto_names_a_base_models_draft_and_one_that_never_saw_thinking(target, sibling_folder, monkeypatch, caplog):
    monkeypatch.setattr(pairs, "PAIRS", [pairs.Pair("Big-9B", str(sibling_folder), without_thinking=True)])
    for name, drafters, note in [("Big-9B", 2, "without thinking"), ("Big-9B-Pirate", 1, f"name {sibling_folder}")]:
        named = replace(target, checkpoint=replace(target.checkpoint, name=name))
        with caplog.at_level(logging.INFO, "tokenleap"):
            for _ in range(2):
                assert len(Engine(named, threads=1).generate([1], max_tokens=2).stats.by_drafter) == drafters
        assert caplog.text.count(note) == 1


@pytest.mark.parametrize("online", [True, False])
def test_a_quant_of_a_repo_of_safetensors_says_what_to_type(hub, llama_folder, online):
    shutil.copytree(llama_folder, hub.repo, dirs_exist_ok=True)
    if not online:
        load_model("owner/repo")
    hub.online = online
    with pytest.raises(CheckpointError, match=r"has safetensors, and :Q4_K_M .* type owner/repo alone \(with --quant"):
        load_model("owner/repo:Q4_K_M")


def test_a_name_without_its_owner_or_its_tag_says_what_to_type(quants, pull):
    pull("registry.ollama.ai/library/tiny/1b")
    opened("owner/repo:Q8_0"), opened("owner/repo:F16")
    hints = {"Repo": "owner/repo:F16 or owner/repo:Q8_0", "repo:q8_0": "owner/repo:Q8_0", "tiny": "tiny:1b"}
    for name, hint in hints.items():
        with pytest.raises(CheckpointError, match=f"whole name {name}; type {hint}$"):
            load_model(name)


@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_is_refused_in_a_folder_and_before_a_download(hub, llama_folder, with_base):
    if with_base:
        shutil.copytree(llama_folder, hub.repo, dirs_exist_ok=True)
    (hub.repo / "adapter_config.json").write_text('{"base_model_name_or_path": "maker/base"}')
    shutil.copy(llama_folder / "model.safetensors", hub.repo / "adapter_model.safetensors")
    for source in (hub.repo, hub.repo / "adapter_model.safetensors", "owner/repo"):
        with pytest.raises(CheckpointError, match=r"holds an adapter.*--lora.*type maker/base"):
            load_model(source)
    assert hub.calls == ["list", "adapter_config.json"]


def test_an_adapter_that_only_the_repos_listing_shows_is_refused_offline(hub, llama_folder):
    shutil.copytree(llama_folder, hub.repo, dirs_exist_ok=True)
    snapshot = snapshot_holding(load_model("owner/repo").checkpoint.path)
    snapshot.save_listing(snapshot.listing() | {"adapter_config.json": 1})
    hub.online = False
    with pytest.raises(CheckpointError, match="holds an adapter"):
        load_model("owner/repo")


def test_an_adapter_in_a_gguf_file_is_refused(llama_folder, tmp_path):
    with pytest.raises(CheckpointError, match="is an adapter"):
        load_model(convert_llama(llama_folder, tmp_path / "m.gguf", **{"general.type": "adapter"}))


def test_a_base_model_whose_template_the_hubs_client_found_absent_starts_without_the_network(hub, llama_folder):
    shutil.copytree(llama_folder, hub.repo, dirs_exist_ok=True)
    (hub.repo / "tokenizer_config.json").write_text("{}")
    for file in hub.repo.glob("*.*"):
        hub.download("owner/repo", file.name)
    (absent := hub.cache / ".no_exist" / hub.refs["main"]).mkdir(parents=True)
    (absent / "chat_template.jinja").touch()
    hub.calls.clear()
    assert (load_model("owner/repo").template, hub.calls) == (None, [])


def test_the_hubs_client_is_imported_only_for_a_listing_that_it_alone_has(tmp_path, monkeypatch):
    """That import would slow every start."""
    monkeypatch.setenv("TOKENLEAP_HOME", str(tmp_path / "home"))
    repo = tmp_path / "models--owner--repo"
    snapshot = snapshot_holding(repo / "snapshots" / ("a" * 40))
    with mock.patch.dict(sys.modules, huggingface_hub=None):
        assert snapshot.listing() is None
    write_tree_cache(str(repo), snapshot.commit, {"config.json": TreeCacheEntry(size=7, blob_id="b" * 40)})
    assert snapshot.listing() == {"config.json": 7}
    with mock.patch.dict(sys.modules, huggingface_hub=None):
        assert snapshot.listing() == {"config.json": 7}
