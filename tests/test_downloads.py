"""`pull`, `list` and `rm`."""

import json
import shutil

import pytest
from support import families, tiny
from support.gguf_files import convert_llama
from support.heads import Head
from support.hub import Hub

from tokenleap import Engine, TokenleapError, cli, load_model
from tokenleap.backends.cpu import packed_cache
from tokenleap.cli import piped


@pytest.fixture
def hub(tmp_path, monkeypatch, llama_folder):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    hub = Hub(tmp_path, monkeypatch)
    shutil.copytree(llama_folder, hub.repo, dirs_exist_ok=True)
    for quant in ("Q8_0", "Q4_0"):
        convert_llama(llama_folder, hub.repo / f"m-{quant}.gguf", quant)
    return hub


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = cli._dispatch(list(arguments))
        return status or capsys.readouterr().out

    return run


def listed(command):
    return {row["name"]: (row["draft"], row["bytes"]) for row in json.loads(command("list", "--json"))["models"]}


def test_pull_fetches_the_draft_too_and_list_names_it(hub, command):
    Head(tiny.llama(), families.reference("qwen3")).save_gguf(hub.repo / "mtp-m-Q8_0.gguf")
    assert command("pull", "owner/repo:q4_0") == "owner/repo:q4_0 is on disk, and drafts with mtp-m-Q8_0.gguf\n"
    hub.online = False
    assert listed(command) == {"owner/repo:Q4_0": ("mtp-m-Q8_0.gguf", (hub.repo / "m-Q4_0.gguf").stat().st_size)}
    assert "mtp" in Engine.load("owner/repo:Q4_0", threads=1).generate([1], max_tokens=2).stats.by_drafter
    assert command("list").split()[:5] == ["NAME", "DRAFT", "SIZE", "owner/repo:Q4_0", "mtp-m-Q8_0.gguf"]


def test_rm_asks_first_and_takes_only_that_model_and_its_packed_weights(hub, command, monkeypatch):
    names = ["owner/repo", "owner/repo:Q4_0", "owner/repo:Q8_0"]
    paths = [load_model(name).checkpoint.path for name in names]
    (blob := hub.cache / "blobs/1234").parent.mkdir()  # as the hub's client keeps a file
    paths[1].rename(blob)
    paths[1].symlink_to(blob)
    packed_cache.entries()[1][0].unlink()
    load_model(names[1])
    with pytest.raises(TokenleapError, match=r"other programs share\. Add --yes"):
        command("rm", names[1])
    monkeypatch.setattr(piped, "is_terminal", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda *args, **options: False)
    assert (command("rm", names[1]), list(listed(command)), len(packed_cache.entries())) == (1, names, 3)
    command("rm", "owner/repo:q4_0", "--yes")
    assert (list(listed(command)), len(packed_cache.entries()), blob.exists()) == (names[::2], 2, False)
    with pytest.raises(TokenleapError, match="not among the downloads"):
        command("rm", names[1], "-y")
    command("rm", names[0], "-y")
    assert (listed(command), packed_cache.entries(), hub.cache.exists()) == ({}, [], False)


def test_one_file_reached_by_two_paths_is_packed_once_and_read_only(hub, tmp_path):
    (link := tmp_path / "other.gguf").symlink_to(path := load_model("owner/repo:Q8_0").checkpoint.path)
    for source in (path, link, "hf.co/owner/repo:q8_0"):
        load_model(source)
    assert [status.st_mode & 0o222 for _, status in packed_cache.entries()] == [0]
