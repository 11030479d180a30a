"""Block drafts as llama.cpp, ik_llama.cpp and lucebox write them. Each file is run the way its own engine runs it."""

from dataclasses import replace
from typing import Any

from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.families import gemma4
from tokenleap.models.layers import FULL, SLIDING

LLAMA_CPP_NAMES = {
    "fc": "fc",
    "enc.output_norm": "hidden_norm",
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "joint_proj": "markov_head.joint_proj",
    "conf_proj": "confidence_head.proj",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
    "selector_hidden": "candidate_selector.hidden_projection",
    "d2t": "draft_token_ids",  # GGUF's d2t holds ids, whereas safetensors' holds offsets.
}
_NAMES = LLAMA_CPP_NAMES | {
    **dict.fromkeys(["dflash_fc", "dflash.fc"], "fc"),
    **dict.fromkeys(["dflash_hidden_norm", "dflash.hidden_norm"], "hidden_norm"),
    "dflash.dspark.markov.w1": "markov_head.markov_w1.weight",
    "dflash.dspark.markov.w2": "markov_head.markov_w2.weight",
    "dflash.dspark.confidence": "confidence_head.proj",
}
LAYER_NAMES = {
    "attn_sinks.weight": "self_attn.attention_sink_bias",
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
    "post_attention_norm": "post_attention_layernorm",
}
KEYS = {
    "block_size": "block_size",
    "sample_from_anchor": "sample_from_anchor",
    "attention.scale": "attention_scale",
    "attention.value_scale": "attention_value_scale",
    "logit_scale": "output_multiplier",
    "embedding_scale": "input_embedding_scale",
    **{
        key: key
        for key in (
            "attn_logit_softcapping",
            "hidden_activation",
            "conv_kernel_size",
            "conv_group_size",
            "selector_top_k",
        )
    },
}


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    tensors, own = checkpoint.tensors, layouts.architecture_config(checkpoint)
    own = own.overlaid(own.under("dflash.").values)
    llama_cpp, lucebox = checkpoint.architecture == "dflash", "dflash.fc.weight" in tensors
    sandwiched = "blk.0.ffn_norm.weight" in tensors and "blk.0.post_attention_norm.weight" in tensors
    config: dict[str, Any] = {theirs: own.get(key) for key, theirs in KEYS.items()}
    config |= {
        "model_type": "qwen3",
        "mask_token_id": own.get("mask_token_id", checkpoint.config.get("tokenizer.ggml.mask_token_id")),
        "target_layer_ids": [i - 1 for i in own.counts("target_layers")]
        if "target_layers" in own
        else own.get("target_layer_ids"),
        "num_captured_layers": own.get("n_target_layers"),
        "sample_from_anchor": own.flag("sample_from_anchor", "markov_w1.weight" in tensors),
        "layer_types": _layer_types(own),
        "is_causal": own.flag("attention.causal", False) if llama_cpp else None,
        "window_from_anchor": lucebox,
        "backbone_rotary_base": None if llama_cpp else own.get("backbone_rotary_base"),
        "attention_k_eq_v": sandwiched and "blk.0.attn_v.weight" not in tensors,
        "attention_value_norm": "blk.0.layer_output_scale.weight" in tensors,
        "embeds_as_target": True,
    }
    layer_names = LAYER_NAMES | (gemma4.GGUF_LAYER_NAMES if sandwiched else {})
    standard = layouts.from_gguf(checkpoint, config=config, names=_NAMES, layer_names=layer_names)
    return replace(standard, config=standard.config.overlaid({"tie_word_embeddings": False}))


def _layer_types(own: Config) -> list[str]:
    count, key = own.count("block_count", high=4096), "attention.sliding_window_pattern"
    if not own.get("attention.sliding_window"):
        return [FULL] * count
    return layouts.layer_types_from_flags(own, key, SLIDING) or [SLIDING] * count
