"""Checkpoints as their makers publish them: multimodal, and with the keys of earlier releases of transformers."""

import re
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file
from support import families, tiny
from support.families import FAMILIES, assert_close
from support.passes import logits_of

from tokenleap import Engine, TokenleapError, load_model
from tokenleap.models.families import registry

TEXT = tiny.some_tokens(40)
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_GEMMA_VISION = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
MODALITIES = {
    "qwen3_5": {"vision_config": _QWEN_VISION, "tie_word_embeddings": True},
    "qwen3_5_moe": {"vision_config": _QWEN_VISION},
    "gemma4": {"vision_config": _GEMMA_VISION, "audio_config": _TOWER | {"output_proj_dims": 32}},
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 8, "output_proj_dims": 32},
        "audio_config": {"audio_embed_dim": 32},
    },
}


def assert_loads_as(folder, reference):
    with families.half_precision_cache():
        expected = tiny.reference_logits(reference, TEXT)
    assert_close(logits_of(load_model(folder, quant="none"), TEXT), expected, "cpu")


@pytest.mark.parametrize("family", MODALITIES)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, family):
    name, text_config = FAMILIES[family]
    model_class = getattr(transformers, f"{name}ForConditionalGeneration")
    config = model_class.config_class(text_config=tiny.SIZES | text_config | {"pad_token_id": 0}, **MODALITIES[family])
    reference = families.well_conditioned(tiny.randomised(model_class(config)))
    assert_loads_as(tiny.save_model(tmp_path, reference), reference)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma4", {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": None}),
        ("gemma4_moe", {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("gemma4_moe", {"moe_intermediate_size": None, "expert_intermediate_size": 32}),
        ("glm4_moe", {"rope_parameters": None, "rope_theta": 10000, "partial_rotary_factor": 0.5}),
        ("smollm3", {"no_rope_layers": None, "layer_types": None, "tie_word_embeddings": None}),
        ("smollm3, sliding", {"layer_types": None}),
        ("qwen2", {"layer_types": None}),
        ("qwen3", {"layer_types": None, "sliding_window": 8, "use_sliding_window": False, "max_window_layers": 1}),
        ("qwen3_moe", {"num_local_experts": None, "num_experts": 6}),
        ("qwen3_5", {"layer_types": None, "full_attention_interval": 4, "output_gate_type": "swish"}),
    ],
)
def test_the_keys_of_published_configs(tmp_path, family, keys):
    tiny.edit_config(tiny.save_model(tmp_path, families.reference(family)), **keys)
    assert_loads_as(tmp_path, families.reference(family))


def test_qwens_experts_in_one_tensor(tmp_path):
    reference = families.reference("qwen3_5_moe")
    path = tiny.save_model(tmp_path, reference) / "model.safetensors"
    assert "model.layers.0.mlp.experts.gate_up_proj" in reference.state_dict().keys() - load_file(path)
    save_file(reference.state_dict(), path)
    assert_loads_as(tmp_path, reference)


def test_tokens_that_gemma_suppresses_never_come_up(tmp_path):
    before = logits_of(load_model(tiny.save_model(tmp_path, families.reference("gemma4_unified"))), TEXT)
    tiny.edit_config(tmp_path, "generation_config.json", suppress_tokens=[5, 200])
    before[:, [5, 200]] = -np.inf
    np.testing.assert_array_equal(logits_of(load_model(tmp_path), TEXT), before)


def test_a_model_with_chunked_attention_runs_within_its_first_chunk(tmp_path):
    chunks = {"chunk_size": 256, "local_size": 16}
    tiny.edit_config(tiny.save_model(tmp_path, families.reference("qwen2")), dual_chunk_attention_config=chunks)
    assert Engine.load(tmp_path).context == 240


def test_the_manuals_example_adds_a_family(tmp_path, monkeypatch):
    config = transformers.Phi3Config(**tiny.SIZES, sliding_window=families.WINDOW)
    reference = tiny.randomised(transformers.Phi3ForCausalLM(config))
    with pytest.raises(TokenleapError, match=r"'phi3' is not supported; these are: llama, .*gemma4"):
        load_model(tiny.save_model(tmp_path, reference))
    manual, names = (Path(__file__).parents[1] / "docs/models.md").read_text(), {}
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1], names)
    family = registry.Family("phi3", "", names["standardise"], names["build"])
    monkeypatch.setattr(registry, "FAMILIES", [*registry.FAMILIES, family])
    assert_loads_as(tmp_path, reference)
