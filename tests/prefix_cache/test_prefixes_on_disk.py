"""Prefixes on disk: what finds them again, who may read them, and what damage or a full disk costs."""

import errno
import json
import os
import shutil
import stat

import pytest
from support import families, tiny
from support.command import tokenleap
from support.scripted import GREEDY, plain
from support.serving import TEXT, in_process

from tokenleap import Engine, OptionError, load_model
from tokenleap.backends.blocks import BLOCK_SLOTS
from tokenleap.backends.cpu import _native
from tokenleap.prefix_cache import disk, folder

PROMPT = tiny.some_tokens(2 * BLOCK_SLOTS + 90)
BLOCK = BLOCK_SLOTS * 3 * 2 * 2 * 16 * 2  # in bytes


@pytest.fixture(autouse=True)
def _empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLEAP_HOME", str(tmp_path / "home"))


def cached_after_restart(model, prompt=PROMPT, **options):
    """It also checks the answer."""
    options = {"draft": "none", "threads": 1} | options
    result = Engine(model, persist_cache=True, **options).generate(prompt, max_tokens=6, sampling=GREEDY)
    assert result.tokens == Engine(model, **options).generate(prompt, max_tokens=6, sampling=GREEDY).tokens
    return result.stats.cached_tokens


def files():
    """The most recently used first, which puts a text's blocks in order."""
    return [path for path, _ in folder.entries()]


def test_nothing_is_stored_unless_asked_for(target):
    plain(target, PROMPT, 2)
    assert not folder.folder().exists()
    with pytest.raises(OptionError, match="persist_cache must be True or False"):
        Engine(target, persist_cache="no")


def test_another_question_finds_the_part_of_a_block_that_it_shares(target):
    assert cached_after_restart(target) == 0
    assert cached_after_restart(target, [*PROMPT[:-30], 256, 1]) == len(PROMPT) - 30
    assert cached_after_restart(target, [*PROMPT[:300], 256]) == 300


def test_a_growing_conversation_has_one_file_for_each_block(target):
    text = []
    for turn in range(4):
        text += PROMPT[100 * turn :][:100]
        text += Engine(target, "none", persist_cache=True).generate(text, max_tokens=6, sampling=GREEDY).tokens
    assert len(files()) == 2


@pytest.mark.skipif(os.name != "posix", reason="needs Unix permissions")
def test_only_their_owner_can_read_them(target, monkeypatch, caplog):
    folder.folder().mkdir(0o755, parents=True)
    cached_after_restart(target)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder.folder(), *files())] == [0o700, *[0o600] * 3]
    monkeypatch.setattr(os, "getuid", lambda: folder.folder().stat().st_uid + 1)
    assert cached_after_restart(target) == 0
    assert caplog.text.count("belongs to another user") == 1


@pytest.mark.slow
@pytest.mark.parametrize("change", ["weights", "config", "quant", "kv_quant", "device", "version"])
def test_whatever_changes_the_bits_changes_the_key(tmp_path, monkeypatch, change):
    path, loading, options = tiny.save_model(tmp_path / "model", tiny.llama()), {}, {}
    cached_after_restart(load_model(path))
    monkeypatch.setenv("TOKENLEAP_ISA", _native.instruction_sets()[-1])
    assert cached_after_restart(load_model(path), threads=2, batch=40, context=700, draft="lookup") == len(PROMPT) - 1
    monkeypatch.delenv("TOKENLEAP_ISA")
    if change == "weights":
        before = (path / "model.safetensors").stat()
        tiny.llama(seed=1).save_pretrained(tmp_path / "other")
        shutil.copyfile(tmp_path / "other/model.safetensors", path / "model.safetensors")
        os.utime(path / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "config":
        tiny.edit_config(path, rms_norm_eps=0.5)
    elif change == "version":
        monkeypatch.setattr(disk, "VERSION", disk.VERSION + 1)
    elif change == "kv_quant":
        options = {"kv_quant": "q8_0"}
    else:
        loading = {"quant": "q4_0"} if change == "quant" else {"device": "torch-cpu"}
    assert cached_after_restart(load_model(path, **loading), **options) == 0


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


DAMAGE = {
    "empty": lambda data, other: b"",
    "truncated": lambda data, other: data[:-1],
    "longer": lambda data, other: data + b"\0",
    "zeros": lambda data, other: bytes(len(data)),
    "ones": lambda data, other: b"\xff" * len(data),
    "a bit of the count": lambda data, other: flip(data, 15),
    "a bit of a token": lambda data, other: flip(data, 24),
    "a bit of a key": lambda data, other: flip(data, len(data) // 2),
    "another block": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_block_is_passed_over_and_written_again(target, damage):
    cached_after_restart(target)
    first, second, _ = files()
    second.write_bytes(DAMAGE[damage](second.read_bytes(), first.read_bytes()))
    assert [cached_after_restart(target) for _ in range(2)] == [BLOCK_SLOTS, len(PROMPT) - 1]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
@pytest.mark.parametrize("kind", [".block", ".snapshot"])
def test_a_model_with_snapshots_survives_damage_to_either_kind_of_file(tmp_path, family, kind):
    model = load_model(tiny.save_model(tmp_path / "model", families.reference(family)))
    cached_after_restart(model)
    for path in files():
        if path.suffix == kind:
            path.write_bytes(flip(path.read_bytes(), -9))
    assert [cached_after_restart(model) for _ in range(2)] == [0, len(PROMPT) - 1]


def test_foreign_files_are_passed_over(target):
    cached_after_restart(target)
    label, parent, _, _ = files()[0].name.split(".")
    for name in ("notes.txt", "a.b.c.d", f"{label}.{parent}.1234.block"):
        (folder.folder() / name).write_text("hello " * 99)
    (folder.folder() / f"{label}.{parent}.5678.block").mkdir()
    assert cached_after_restart(target, [*PROMPT[:100], 256]) == 100
    tokenleap("cache", "--clear")
    assert (folder.folder() / "notes.txt").exists() and (folder.folder() / "a.b.c.d").exists()


def test_the_cap_holds_and_the_least_recently_used_text_loses_its_end(target, monkeypatch):
    monkeypatch.setenv("TOKENLEAP_PREFIX_CACHE_GB", str(2.5 * BLOCK / 1e9))
    assert [cached_after_restart(target) for _ in range(2)] == [0, 2 * BLOCK_SLOTS]
    cached_after_restart(target, [256, *PROMPT[:250]])
    assert sum(path.stat().st_size for path in files()) <= 2.5 * BLOCK
    assert cached_after_restart(target) == BLOCK_SLOTS
    monkeypatch.setenv("TOKENLEAP_PREFIX_CACHE_GB", "plenty")
    with pytest.raises(OptionError, match="TOKENLEAP_PREFIX_CACHE_GB"):
        Engine(target, persist_cache=True)


@pytest.mark.parametrize("fault", ["nearly full", "full", "a file in the way"])
def test_a_disk_that_takes_nothing_costs_one_warning(target, monkeypatch, caplog, fault):
    def full(name, parts):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1000))
    elif fault == "full":
        monkeypatch.setattr(folder, "_checksum", full)
    else:
        folder.folder().parent.mkdir(parents=True)
        folder.folder().touch()
    assert cached_after_restart(target) == 0
    assert (caplog.text.count("cannot keep prefixes"), files()) == (1, [])


@pytest.mark.slow
def test_the_commands_store_list_and_clear_them(llama_folder):
    def cached():
        flags = ["--persist-cache", "--json", "--max-tokens", 2]
        return json.loads(tokenleap("run", llama_folder, "Tell me. " * 40, *flags)[0])["stats"]["cached_tokens"]

    assert (cached(), cached() > 300) == (0, True)
    assert "prefixes of" in tokenleap("cache")[0]
    tokenleap("cache", "--prefixes", "--clear")
    listed = tokenleap("cache")[0]
    assert (".packed" in listed, "prefixes of" in listed, cached()) == (True, False, 0)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--isolate"]])
def test_a_server_that_was_killed_resumes_unless_it_isolates(llama_folder, flags):
    for _ in range(2):
        with in_process(llama_folder, "--persist-cache", *flags) as server:
            usage = json.loads(server.call(TEXT, {"prompt": PROMPT, "max_tokens": 2}).text)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == (0 if flags else len(PROMPT) // 64 * 64)
    assert ("--persist-cache has no effect" in server.notes, folder.folder().exists()) == (bool(flags), not flags)
