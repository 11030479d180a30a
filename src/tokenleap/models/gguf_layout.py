"""Restates a GGUF file's settings and tensor names as transformers has them, which is what networks read."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.settings import Settings

_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_ROPE_KEYS = {
    "freq_base": "rope_theta",
    "scaling.factor": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_beta_slow": "beta_slow",
    "scaling.yarn_attn_factor": "attention_factor",
}
_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def own_settings(checkpoint: Checkpoint) -> Settings:
    """The metadata under the file's architecture."""
    return checkpoint.settings.under(checkpoint.architecture + ".")


def translate(
    checkpoint: Checkpoint,
    *,
    config: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    layer_names: Mapping[str, str] | None = None,
) -> Checkpoint:
    """The arguments add to, or override, what all architectures share.

    A key of `names` or `layer_names` is a whole name, or one without its `.weight` or `.bias`.
    """
    names, layer_names = {**_NAMES, **(names or {})}, {**_LAYER_NAMES, **(layer_names or {})}
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        layer = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        tensors[f"model.layers.{layer[1]}.{_rename(layer[2], layer_names)}" if layer else _rename(name, names)] = tensor

    own = own_settings(checkpoint)
    values = {theirs: own.get(key) for key, theirs in _KEYS.items()}
    values["tie_word_embeddings"] = "lm_head.weight" not in tensors
    if embedding := tensors.get("model.embed_tokens.weight"):
        values["vocab_size"] = embedding.shape[0]
    values["rope_parameters"] = _rope(own)
    return replace(checkpoint, settings=Settings(values | dict(config or {}), own.origin), tensors=tensors)


def _rename(name: str, table: Mapping[str, str]) -> str:
    stem, _, kind = name.rpartition(".")
    return table.get(name) or (f"{table[stem]}.{kind}" if stem in table else name)


def _rope(own: Settings) -> dict[str, Any]:
    rope = own.under("rope.")
    values = {theirs: rope.get(key) for key, theirs in _ROPE_KEYS.items() if key in rope}
    kind = rope.text("scaling.type", "linear" if rope.get("scaling.factor") else "none")
    values["rope_type"] = "default" if kind == "none" else kind
    if "dimension_count" in rope:
        head_dim = own.get("attention.key_length") or own.count("embedding_length") // own.count("attention.head_count")
        # The half guards against rounding down when the count is worked out again.
        values["partial_rotary_factor"] = (rope.count("dimension_count") + 0.5) / own.count(
            "attention.key_length", head_dim
        )
    return values
