"""A tiny random model of each family, and the devices to run them on."""

import os
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import torch
import transformers

from support import tiny

# `make gpu-check` names another.
TORCH_DEVICE = os.environ.get("TOKENLEAP_TEST_DEVICE", "torch-cpu")
DEVICES = ["cpu", TORCH_DEVICE]
WINDOW = 16
SLIDING, FULL = "sliding_attention", "full_attention"

_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e3,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
GEMMA = {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "layer_types": [SLIDING, FULL] * 2,
    "final_logit_softcapping": 9.0,
}
_LARGE_GEMMA = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# The name of transformers' class, and what its config has beyond `tiny.SIZES`.
FAMILIES = {
    "mistral": ("Mistral", {"sliding_window": WINDOW}),
    "smollm3": ("SmolLM3", {"num_hidden_layers": 5}),
    "smollm3, sliding": (
        "SmolLM3",
        {"no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3Moe", _EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen3_moe, partly dense": ("Qwen3Moe", _EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "qwen3_5": ("Qwen3_5", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("Qwen3_5Moe", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "glm4_moe": (
        "Glm4Moe",
        {
            "head_dim": 32,
            "n_routed_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "routed_scaling_factor": 2.5,
            "attention_bias": True,
            "use_qk_norm": True,
        },
    ),
    "gemma4": (
        "Gemma4",
        GEMMA
        | {
            "num_hidden_layers": 6,
            "layer_types": [SLIDING, SLIDING, FULL] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": tiny.VOCAB,
        },
    ),
    "gemma4_moe": (
        "Gemma4",
        _LARGE_GEMMA
        | {
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    "gemma4_unified": ("Gemma4Unified", _LARGE_GEMMA),
}


def build(family, seed=0, **changes):
    name, settings = FAMILIES[family]
    model_class = getattr(transformers, f"{name}ForCausalLM")
    return calmed(tiny.randomised(model_class(model_class.config_class(**tiny.SIZES | settings | changes)), seed))


def calmed(model):
    """Gemma does not scale attention scores, so with norms near one they would magnify every rounding."""
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "gemma" in model.config.model_type and "q_norm" in name:
                tensor *= 0.25
    return model


@cache
def reference(family):
    """Shared, so not to be changed."""
    return build(family)


@contextmanager
def half_precision_cache():
    """Has transformers round keys and values as our caches do, or a near tie would send a row to another expert."""
    attention = torch.nn.functional.scaled_dot_product_attention

    def rounded(query, key, value, *others, **options):
        return attention(query, key.half().float(), value.half().float(), *others, **options)

    with torch.no_grad(), mock.patch("torch.nn.functional.scaled_dot_product_attention", rounded):
        yield


def assert_close(ours, theirs, device):
    """Row by row, relative to the row's length. In bfloat16, some rows of a random model go to other experts."""
    theirs = np.asarray(theirs)
    assert ours.shape == theirs.shape
    errors = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
    if device.endswith("cpu"):
        assert errors.max() < 0.002
    else:
        assert np.quantile(errors, 0.25) < 0.08  # transformers' own reaches 0.035 in bfloat16, and a mistake gives 1
