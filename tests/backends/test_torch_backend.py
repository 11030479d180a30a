"""What is particular to the torch backend. Its parity with transformers is tested with each family and head."""

import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from support import families, tiny
from support.batches import running_in
from support.families import TORCH_DEVICE, assert_close
from support.gguf_files import convert_llama
from support.passes import Sequence, logits_of
from support.scripted import GREEDY, Scripted, plain
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenleap import Engine, Sampling, TokenleapError, load_model
from tokenleap.backends import backend_for
from tokenleap.backends.interface import SamplingFilter, SamplingRule
from tokenleap.backends.pytorch import program
from tokenleap.backends.pytorch.runtime import TorchRuntime
from tokenleap.backends.pytorch.sampling import choose
from tokenleap.engine.sampling import Sampler

TEXT = tiny.some_tokens(300)
on_cpu = pytest.mark.skipif(TORCH_DEVICE != "torch-cpu", reason="stands in for a GPU")


class Tape(TorchDispatchMode):
    """Does on a CPU what a CUDA graph does: repeats the same kernels on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if any(word in str(operation) for word in ("_local_scalar_dense", "nonzero", "lift_fresh", "aten.item")):
            raise RuntimeError(f"{operation} needs the host")
        result = operation(*arguments, **options or {})
        self.calls.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        for operation, arguments, options, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    @classmethod
    def capture(cls, function):
        with cls() as tape:
            return function(), tape.replay


@pytest.fixture
def graphs(monkeypatch):
    """Turns graphs on where there is no GPU. Returns a function that lists the graphs that have been captured."""
    programs, compile_ = [], TorchRuntime.compile
    monkeypatch.setattr(TorchRuntime, "compile", lambda *args: programs.append(compile_(*args)) or programs[-1])
    if not TORCH_DEVICE.startswith("torch-cuda"):
        monkeypatch.setattr(TorchRuntime, "_new_capture", lambda self: Tape.capture)
    return lambda: [key for each in programs for key in each.graphs]


def tiny_model(folder, family, device=TORCH_DEVICE):
    return load_model(tiny.save_model(folder, families.reference(family)), quant="none", device=device)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
def test_graphs_follow_the_text_the_tree_and_the_window(tmp_path, graphs, family, caplog):
    """Each shape comes back with other tokens, parents and lengths, up to and past a step in attention's span."""
    sequence, seen, text = Sequence(tiny_model(tmp_path, family), max_pending=4), [], []
    for step in range(150):
        parents, path = [([-1], [0]), ([-1, 0, 0, 2], [0, 2, 3]), ([-1, 0, 1, 0], [0, 3])][step % 3]
        tokens = TEXT[step:][: len(parents)]
        seen.append(sequence.pend(tokens, parents)[path])
        sequence.cache.keep(path)
        text += [tokens[node] for node in path]
    assert len(graphs()) == 2  # those from before the second block was allocated have gone
    assert "without CUDA graphs" not in caplog.text
    with families.half_precision_cache():
        assert_close(np.concatenate(seen), tiny.reference_logits(families.reference(family), text), TORCH_DEVICE)


def test_a_shape_counts_as_warming_up_until_it_has_a_graph(llama_folder, graphs):
    sequence, counts = Sequence(load_model(llama_folder, device=TORCH_DEVICE)), []
    for rows in (1, 1, 1, 1, 1, 40):  # Forty rows are too many for a graph.
        sequence.feed(TEXT[:rows])
        counts.append((sequence.runner.runtime.num_warm_ups(), len(graphs())))
    assert counts == [(1, 0), (2, 0), (3, 1), (3, 1), (3, 1), (3, 1)]


def test_requests_share_graphs_that_keep_none_of_their_caches_alive(llama_folder, graphs):
    engine, storages = Engine.load(llama_folder, "none", device=TORCH_DEVICE), []
    budget = engine._core._loop.ctx.caches.budget
    for start in range(12):
        with engine.begin(TEXT[start:][:40], max_tokens=6) as generation:
            storages.append(weakref.ref(running_in(engine).sequence.cache.storage))
            list(generation)
        engine.reset()
    assert (len(graphs()), sum(storage() is not None for storage in storages) <= 1) == (1, True)
    assert budget.allocated == 256 * 3 * 2 * 2 * 16 * 2  # one block: slots, layers, keys and values, heads, 16 halves


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
def test_passes_that_need_the_host_are_never_captured(tmp_path, graphs, family, caplog):
    logits_of(tiny_model(tmp_path, family), TEXT[:6], chunk=1)
    assert (graphs(), caplog.text) == ([], "")


@on_cpu
@pytest.mark.parametrize("fault", ["cannot capture", "wrong numbers"])
def test_a_faulty_graph_gives_way_to_the_eager_pass(llama_folder, monkeypatch, fault, caplog):
    def capture(function):
        outputs = function()
        if fault == "cannot capture":
            raise RuntimeError(fault)
        return outputs, lambda: outputs["logits"].add_(1)

    model = load_model(llama_folder, device="torch-cpu")
    expected = logits_of(model, TEXT[:9], chunk=1)
    monkeypatch.setattr(TorchRuntime, "_new_capture", lambda self: capture)
    np.testing.assert_array_equal(logits_of(model, TEXT[:9], chunk=1), expected)
    assert caplog.text.count("without CUDA graphs") == 1


def test_the_least_recently_used_graph_makes_room(llama_folder, graphs, monkeypatch):
    monkeypatch.setattr(program, "_MAX_GRAPHS", 2)
    sequence = Sequence(load_model(llama_folder, device=TORCH_DEVICE))
    for rows in (1, 2, 1, 3):
        sequence.feed(TEXT[: 3 * rows], rows)
    assert [key[0][2] for key in graphs()] == [1, 3]


@on_cpu
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=3), Sampling(seed=3, top_k=0, repeat_penalty=1.2)])
def test_an_engine_with_graphs_writes_what_the_native_one_does(llama_folder, sibling_folder, graphs, sampling):
    native = load_model(llama_folder, quant="none")
    expected = plain(native, TEXT[:9], 40, sampling).tokens
    # The backends' logits differ by up to 0.0003, so equal text is only owed if every token wins by more than that.
    text, sampler, runtime = TEXT[:9] + expected, Sampler(sampling, 9), native.backend.runtime(1)
    handicapped = logits_of(native, text[:-1]) - 0.002 * np.eye(tiny.VOCAB, dtype=np.float32)[text[1:]]
    picks = [
        runtime.rank(handicapped, n - 1, sampler.sampling_rule(text[:n], []), 1)[0][0] for n in range(9, len(text))
    ]
    assert picks == expected, "a near tie; use another prompt or seed"

    drafts = [Scripted(text, lambda position: position % 4 == 0, decoy=True), sibling_folder]
    engine = Engine.load(llama_folder, drafts, device="torch-cpu", schedule="tree", max_draft=5, threads=1)
    result = engine.generate(TEXT[:9], max_tokens=40, sampling=sampling)
    assert (result.tokens, result.stats.accepted > 10, len(graphs()) > 1) == (expected, True, True)


@on_cpu
@pytest.mark.parametrize("family", families.FAMILIES)
def test_bfloat16_stays_within_what_is_asked_of_a_gpu(tmp_path, monkeypatch, family):
    backend = backend_for("torch-cpu")
    backend._dtype = torch.bfloat16
    monkeypatch.setattr("tokenleap.models.loading.backend_for", lambda device: backend)
    reference = families.reference(family, all_experts=True)
    model = load_model(tiny.save_model(tmp_path, reference), quant="none", device="torch-cpu")
    assert_close(logits_of(model, TEXT[:40]), tiny.reference_logits(reference, TEXT[:40]), "torch-cuda")


@pytest.mark.parametrize(
    "sampling_filter", [SamplingFilter(0, 0, 1, 0), SamplingFilter(0.8, 40, 0.95, 0), SamplingFilter(1.5, 64, 1, 0.2)]
)
def test_the_device_picks_the_tokens_that_the_native_sampler_picks(sampling_filter):
    logits = 2 * np.random.default_rng(0).standard_normal((200, 1000), np.float32)
    rules = [SamplingRule(sampling_filter, key * 0x9E3779B97F4A7C15 % 2**64) for key in range(len(logits))]
    native, runtime = backend_for("cpu").runtime(1), backend_for(TORCH_DEVICE).runtime(1)
    expected = [native.rank(logits, row, rule, 3) for row, rule in enumerate(rules)]
    on_device = torch.tensor(logits, device=TORCH_DEVICE.removeprefix("torch-"))
    ranked = [runtime.rank(on_device, row, rule, 3) for row, rule in enumerate(rules)]
    for ours, theirs in zip(ranked, expected, strict=True):
        assert dict(ours) == pytest.approx(dict(theirs), rel=0.01)
    encoded = torch.tensor([rule.as_ints() for rule in rules], device=on_device.device)
    assert choose(on_device, encoded).tolist() == [best[0][0] for best in expected]


def test_a_quantised_file_is_widened_with_a_note_of_the_memory(llama_folder, tmp_path, caplog):
    path = convert_llama(llama_folder, tmp_path / "m.gguf", "Q8_0")
    ours = logits_of(load_model(path, device=TORCH_DEVICE), TEXT[:40])
    assert "widened" in caplog.text
    assert "which takes" in caplog.text
    assert_close(ours, tiny.reference_logits(tiny.llama(), TEXT[:40]), "torch-cuda")


@pytest.mark.parametrize("device", ["cuda:99", "torch-cuda:99", "mps"])
def test_a_device_that_is_not_there(llama_folder, monkeypatch, device):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(TokenleapError, match=f"no device {device}.*use device cpu"):
        load_model(llama_folder, device=device)


def test_without_torch_the_cpu_works_and_a_gpu_says_what_to_install(llama_folder):
    script = "import sys; sys.modules['torch'] = None; from tokenleap.cli import main; main()"
    command = [sys.executable, "-c", script, "run", llama_folder, "Hi", "--max-tokens", "2"]
    assert subprocess.run(command, capture_output=True).returncode == 0
    refused = subprocess.run([*command, "--device", "cuda"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "[torch]" in refused.stderr
