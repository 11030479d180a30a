"""What `auto` and `mtp` find: inside the target, beside it in a folder, or in its repo on the hub."""

import json
import logging
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import families, tiny
from support.command import tokenleap
from support.gguf_files import convert_llama
from support.heads import Assistant, Head
from support.hub import Hub

from tokenleap import CheckpointError, Engine, TokenleapError, load_draft, load_model
from tokenleap.checkpoints.checkpoint import open_checkpoint
from tokenleap.drafters import loading
from tokenleap.drafters.mtp import MtpDraft
from tokenleap.drafters.pairs import UNIVERSAL, candidates


def drafters(target, draft="auto"):
    return set(Engine(target, draft, threads=1).generate([1, 2], max_tokens=2).stats.by_drafter)


def test_one_copy_of_the_targets_own_head_serves_every_engine(tmp_path, monkeypatch):
    target, loads, load = load_model(Head(families.reference("qwen3_5")).save_inside(tmp_path)), [], MtpDraft.__init__
    monkeypatch.setattr(MtpDraft, "__init__", lambda *args: loads.append(load(*args)))
    found = [drafters(target, draft) for draft in ("auto", "mtp", "auto", ["auto", "mtp"])]
    assert found == [{"mtp", "lookup"}, {"mtp"}, {"mtp", "lookup"}, {"mtp", "lookup"}]
    assert len(loads) == 1


def test_a_head_that_the_files_lack_is_an_error_only_when_asked_for(tmp_path, caplog):
    tiny.edit_config(tiny.save_model(tmp_path, families.reference("qwen3_5")), mtp_num_hidden_layers=1)
    target = load_model(tmp_path)
    assert (drafters(target), caplog.text) == ({"lookup"}, "")
    with pytest.raises(TokenleapError, match="no multi-token prediction head"):
        Engine(target, "mtp")


def test_a_folders_drafts_are_matched_by_name_and_a_broken_one_is_passed_over(llama_folder, tmp_path, caplog):
    path = convert_llama(llama_folder, tmp_path / "Tiny-1B-Q8_0.gguf")
    for name in ("mtp-Other-1B-Q8_0", "dflash-tiny-1b", "dspark-Tiny-1B-BF16", "dspark-Tiny-1B-Q4_K_M", "mmproj-F16"):
        (tmp_path / f"{name}.gguf").write_text("broken")
    assert [each.name for each in candidates(open_checkpoint(tmp_path))] == [
        "dspark-Tiny-1B-Q4_K_M.gguf",
        "dflash-tiny-1b.gguf",
    ]
    target = load_model(path)
    assert drafters(target) == drafters(target) == {"lookup"}
    assert caplog.text.count("is not a GGUF file") == 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return Hub(tmp_path, monkeypatch)


def test_a_repos_draft_is_fetched_when_wanted_and_a_second_start_asks_for_nothing(hub, llama_folder):
    for quant in ("Q8_0", "Q4_0"):
        convert_llama(llama_folder, hub.repo / f"m-{quant}.gguf", quant)
    Head(tiny.llama(), families.reference("qwen3")).save_gguf(hub.repo / "extras/mtp-head-Q8_0.gguf")
    target = load_model("owner/repo:Q8_0")
    assert (drafters(target, "lookup"), hub.calls) == ({"lookup"}, ["list", "m-Q8_0.gguf"])
    for _ in range(2):
        assert drafters(load_model("owner/repo:q8_0")) == {"mtp", "lookup"}
        assert hub.calls[2:] == ["extras/mtp-head-Q8_0.gguf"]


def test_a_repo_that_holds_only_a_draft(hub, target):
    Head(tiny.llama(), families.reference("qwen3")).save_gguf(hub.repo / "mtp-head-Q8_0.gguf")
    assert drafters(target, load_draft("owner/repo:Q8_0")) == {"mtp"}


@pytest.mark.slow
def test_inspect_describes_heads_and_names_what_auto_would_use(tmp_path):
    Assistant("gemma4").model.save_pretrained(tmp_path / "assistant")
    head = Head(families.reference("qwen3_5"))
    folders = tmp_path / "assistant", head.save_alone(tmp_path / "head"), head.save_inside(tmp_path / "model")
    assistant, alone, model = (json.loads(tokenleap("inspect", folder, "--json")[0]) for folder in folders)
    assert (assistant["kind"], assistant["target_hidden_size"], assistant["sizes"]["hidden"]) == ("mtp draft", 64, 32)
    assert (alone["kind"], alone["own_head"], alone["sizes"]["layers"]) == ("mtp draft", False, 1)
    assert (model["kind"], model["known_draft"]) == ("language model", "its own MTP head")


@pytest.fixture
def universal(sibling_folder, tmp_path, monkeypatch):
    """Stands in for the universal draft with a tiny model of another vocabulary. `fetches` counts its downloads."""
    folder = shutil.copytree(sibling_folder, tmp_path / "universal")
    tiny.tokenizer(merges=[]).save(str(folder / "tokenizer.json"))
    stand_in = SimpleNamespace(fetches=0, online=True)

    def fetch():
        stand_in.fetches += 1
        if not stand_in.online:
            raise CheckpointError("the hub cannot be reached")
        return folder

    monkeypatch.setattr(loading, "UNIVERSAL", UNIVERSAL._replace(fetch=fetch))
    return stand_in


def test_auto_gives_a_large_target_the_universal_draft_and_says_what_it_downloads(target, universal, caplog):
    large = replace(target, bytes_per_pass=2e9)
    with caplog.at_level(logging.INFO, "tokenleap"):
        found = [drafters(large, draft) for draft in ("auto", "auto", "universal", ["auto", "universal"])]
    assert found == [{"universal", "lookup"}, {"universal", "lookup"}, {"universal"}, {"universal", "lookup"}]
    assert (universal.fetches, caplog.text.count("270 MB")) == (1, 1)


def test_a_small_target_gets_the_universal_draft_only_by_name(target, universal):
    small = replace(target, bytes_per_pass=4e8)
    assert (drafters(small), universal.fetches) == ({"lookup"}, 0)
    assert drafters(small, "universal") == {"universal"}


def test_offline_auto_goes_on_with_lookup_and_asking_by_name_is_an_error(target, universal, caplog):
    large, universal.online = replace(target, bytes_per_pass=2e9), False
    assert drafters(large) == drafters(large) == {"lookup"}
    assert (universal.fetches, caplog.text.count("by lookup alone")) == (1, 1)
    with pytest.raises(TokenleapError, match="cannot be reached"):
        Engine(large, "universal")


def test_a_targets_own_draft_comes_before_the_universal_one(tmp_path, universal):
    target = load_model(Head(families.reference("qwen3_5")).save_inside(tmp_path / "model"))
    assert (drafters(replace(target, bytes_per_pass=2e9)), universal.fetches) == ({"mtp", "lookup"}, 0)
