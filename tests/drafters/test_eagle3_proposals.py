"""EAGLE-3's proposals against the speculators library, at several depths and after rejections."""

import json
import random

import pytest
import torch
from support import damage, families, llama_cpp, tiny
from support.command import tokenleap
from support.eagle3 import Eagle
from support.families import DEVICES
from support.heads import assert_proposes_like

from tokenleap import Engine, TokenleapError, load_draft, load_model, train
from tokenleap.checkpoints.checkpoint import open_checkpoint

MODEL = tiny.llama(num_hidden_layers=8)
DEFAULT_STATES = (2, 4, 5)
SLIDING = {"model_type": "qwen3", "layer_types": ["sliding_attention"], "sliding_window": 9, "use_sliding_window": True}
LAYOUTS = {
    "original": ({"states": DEFAULT_STATES, "own_embedding": False}, Eagle.save_original),
    "specforge": (
        {"states": (2, 3, 7)},
        lambda eagle, folder: eagle.save_original(
            folder,
            architectures=["LlamaForCausalLMEagle3"],
            eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2, 6], "use_aux_hidden_state": True},
        ),
    ),
    "speculators": ({"norm_before_residual": True}, Eagle.save_speculators),
    "speculators, default states": (
        {"states": DEFAULT_STATES},
        lambda eagle, folder: eagle.save_speculators(folder, eagle_aux_hidden_state_layer_ids=None),
    ),
    "one norm before fc, biases": ({"norm_before_fc": True, "layer": {"attention_bias": True}}, Eagle.save_speculators),
    "3.1": ({"fc_norm": True, "norm_output": True, "states": (1, 6)}, Eagle.save_speculators),
    "sliding": ({"layer": SLIDING}, Eagle.save_speculators),
    "deepspec": (
        {"states": (1, 2, 4, 5, 7), "reduced": False, "layer": {"model_type": "qwen3"}},
        lambda eagle, folder: eagle.save_deepspec(folder, num_target_layers=8, partial_rotary_factor=0.25),
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("target"), MODEL)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(folder, tmp_path, layout, device):
    options, save = LAYOUTS[layout]
    eagle = Eagle(MODEL, **options)
    assert_proposes_like(eagle, load_model(folder, quant="none", device=device), save(eagle, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe_lite", "lfm2", "gemma3", "qwen3_5"])
def test_other_families_of_target(tmp_path, family):
    eagle = Eagle(families.reference(family))
    target = load_model(tiny.save_model(tmp_path / "target", eagle.target), quant="none")
    assert_proposes_like(eagle, target, eagle.save_speculators(tmp_path / "draft"))


@pytest.mark.slow
@llama_cpp.needed
def test_files_that_llama_cpps_converter_wrote(folder, tmp_path):
    original = Eagle(MODEL, DEFAULT_STATES, own_embedding=False)
    flagged = Eagle(MODEL, (1, 3, 6), norm_before_residual=True, norm_before_fc=True)
    folders = [
        original.save_original(tmp_path / "original", architectures=["LlamaForCausalLMEagle3"]),
        flagged.save_speculators(tmp_path / "flagged"),
    ]
    llama_cpp.convert([(each, each.with_suffix(".gguf"), "--target-model-dir", str(folder)) for each in folders])
    target = load_model(folder, quant="none")
    for eagle, each in zip([original, flagged], folders, strict=True):
        assert_proposes_like(eagle, target, each.with_suffix(".gguf"))
        checkpoint, rng = open_checkpoint(each.with_suffix(".gguf")), random.Random(0)
        assert {damage.runs(damage.damaged(checkpoint, rng), target) for _ in range(50)} == {True, False}


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({"layers.0.hidden_norm.weight": None}, {}, "EAGLE-1 and EAGLE-2"),
        ({}, {"speculators_model_type": "peagle"}, "P-EAGLE"),
        ({}, {"architectures": ["Gemma4Eagle3Model"]}, "Gemma 4 backbone"),
        ({}, {"num_hidden_layers": 2}, "num_hidden_layers"),
        ({}, {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"surprise.weight": torch.ones(3)}, {}, "surprise"),
        ({"d2t": torch.full([88], 999)}, {}, "d2t"),
        ({}, {"eagle_aux_hidden_state_layer_ids": [1, 2, 30]}, r"does not fit.*\[1, 2, 30\] of 8"),
        ({}, {"num_target_layers": 36}, "does not fit.*36 layers"),
        ({"fc.weight": torch.ones(64, 288)}, {}, "does not fit.*96"),
    ],
)
def test_what_cannot_run_is_refused_by_name(folder, tmp_path, tensors, changes, message):
    with pytest.raises(TokenleapError, match=message):
        Engine(load_model(folder), Eagle(MODEL).save_speculators(tmp_path, tensors, **changes))


def test_any_damage_runs_or_is_refused(folder, tmp_path):
    checkpoint, rng = open_checkpoint(Eagle(MODEL, fc_norm=True).save_speculators(tmp_path)), random.Random(0)
    target = load_model(folder)
    assert {damage.runs(damage.damaged(checkpoint, rng), target) for _ in range(150)} == {True, False}


def test_it_is_described_and_is_taken_for_nothing_else(folder, tmp_path):
    draft = Eagle(MODEL, DEFAULT_STATES).save_original(tmp_path / "draft")
    facts = json.loads(tokenleap("inspect", draft, "--json")[0])
    assert (facts["kind"], facts["reduced_vocabulary"], facts["target_hidden_size"]) == ("eagle3 draft", 88, 64)
    assert load_draft(draft).name == "draft"
    with pytest.raises(TokenleapError, match="give it as the draft"):
        load_model(draft)
    with pytest.raises(TokenleapError, match="init cannot adapt it"):
        train(folder, tmp_path / "out", init=draft)
