"""One draft, trained by a rank on each host."""

import shutil

import pytest
import torch
from hosts import ADDRESSES, on, require_isolation
from safetensors.torch import load_file
from support import tiny
from support.jobs import OPTIONS, alone, learnable_model, result_of, spied, together

from tokenleap import Engine, Sampling, load_model

# Sums of some thousands of float32 terms, taken in another order.
ROUNDING = 1e-5


def on_both(first, second):
    require_isolation()
    return together([first, second], ADDRESSES["head"], [on(host) for host in ADDRESSES])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "target", learnable_model())


def distance(ours, reference):
    return ((ours - reference).norm() / reference.norm()).item()


def test_4_two_ranks_take_the_step_of_one_rank_with_both_batches(folder, tmp_path):
    """Gradients are compared too, since Adam's step would hide a wrong scale."""
    options = OPTIONS | {"steps": 3, "keep_data": True}
    ranks = [spied(folder, tmp_path / "two", options, record=tmp_path / f"{rank}.pt") for rank in range(2)]
    for done in on_both(*ranks):
        result_of(done)
    for name, sequences in (("both", 16), ("half", 8)):
        shutil.copytree(tmp_path / "two.training", tmp_path / f"{name}.training")
        result_of(alone(spied(folder, tmp_path / name, options, record=tmp_path / f"{name}.pt", sequences=sequences)))

    first, second, both, half = (torch.load(tmp_path / f"{name}.pt") for name in (0, 1, "both", "half"))
    assert len(both) == 3
    gradients, updates = [], []
    for own, other, reference in zip(first, second, both, strict=True):
        assert sorted(own["samples"] + other["samples"]) == sorted(reference["samples"])
        assert len(own["samples"]) == len(other["samples"]) == 8
        assert torch.equal(own["after"], other["after"])
        gradients.append(distance(own["gradients"], reference["gradients"]))
        updates.append(distance(own["after"] - own["before"], reference["after"] - reference["before"]))
    control = distance(half[0]["gradients"], both[0]["gradients"])
    print(f"in 3 steps, gradients differ by at most {max(gradients):.1e} of their norm, updates by {max(updates):.1e}")
    print(f"with half of the batch, gradients differ by {control:.1e}")
    assert max(gradients) < ROUNDING < control / 1000
    assert max(updates) < 100 * ROUNDING  # Adam divides by each gradient's size, which magnifies the smallest's errors


def test_4_a_killed_run_of_two_ranks_resumes_on_one(folder, tmp_path):
    output, options = tmp_path / "draft", OPTIONS | {"steps": 40}
    survivor, killed = on_both(spied(folder, output, options), spied(folder, output, options, kill_at=22))
    assert (survivor.returncode, "SIGKILL" in killed.stderr, output.exists()) == (1, True, False)
    assert "lost contact with another rank" in survivor.stderr
    step = int(load_file(tmp_path / "draft.training/checkpoint.safetensors")["step"])
    assert 0 < step <= 22

    resumed = alone(spied(folder, output, options))
    result = result_of(resumed)
    before, after = result["tokens_per_pass_before"], result["tokens_per_pass"]
    print(f"killed at step 22 of 40 and resumed from {step}; tokens per pass rose from {before:.2f} to {after:.2f}")
    assert (f"resuming from step {step}\n" in resumed.stderr, "generating" in resumed.stderr) == (True, False)
    assert after > before + 0.5
    engine = Engine(load_model(folder, quant="none"), output, schedule="chain", threads=1)
    assert engine.generate("Hi", max_tokens=40, sampling=Sampling(temperature=0)).stats.accepted > 0
