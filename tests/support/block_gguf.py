"""Writes a `Naive` draft in each engine's GGUF dialect."""

import re

from support import gguf_files
from support.block_drafts import HEAD_DIM, HEADS, HIDDEN, KV_HEADS, MASK, MLP

_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.attention_sink_bias": "attn_sinks.weight",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **{f"{ours}_conv.base_kernel": f"{theirs}_conv_base" for ours, theirs in (("attention", "attn"), ("mlp", "ffn"))},
    **{
        f"{ours}_conv.kernel_projection": f"{theirs}_conv_proj"
        for ours, theirs in (("attention", "attn"), ("mlp", "ffn"))
    },
}
_LLAMA_CPP = {
    "hidden_norm": "enc.output_norm",
    "norm": "output_norm",
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection": "selector_hidden",
}
_NAMES = {
    "llama.cpp": _LLAMA_CPP,
    "ik_llama.cpp": _LLAMA_CPP
    | {"fc": "dflash_fc", "hidden_norm": "dflash_hidden_norm", "post_attention_layernorm": "post_attention_norm"},
    "lucebox": {
        "fc": "dflash.fc",
        "hidden_norm": "dflash.hidden_norm",
        "norm": "output_norm",
        "markov_head.markov_w1.weight": "dflash.dspark.markov.w1",
        "markov_head.markov_w2.weight": "dflash.dspark.markov.w2",
        "confidence_head.proj": "dflash.dspark.confidence",
    },
}


def write(path, naive, dialect, keys=None, architecture=None, kind="F32"):
    names, tensors = _LAYER | _NAMES[dialect], {}
    for name, values in naive.w.items():
        layer, part = re.fullmatch(r"(?:layers\.(\d)\.)?(.*)", name).groups()
        stem, _, ending = part.rpartition(".")
        part = names.get(part) or f"{names.get(stem, stem)}.{ending}"
        tensors[f"blk.{layer}.{part}" if layer else part] = values.numpy()
    if naive.reduced:
        tensors["d2t"] = naive.token_ids.numpy()
    own = {
        "embedding_length": HIDDEN,
        "block_count": 2,
        "feed_forward_length": MLP,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 500.0,
    }
    if any(naive.windows):
        own |= {
            "attention.sliding_window": max(naive.windows),
            "attention.sliding_window_pattern": [w > 0 for w in naive.windows],
        }
    if dialect == "llama.cpp":
        own |= {"block_size": naive.block, "target_layers": [layer + 1 for layer in naive.captured]}
    else:
        own |= {
            "dflash.block_size": naive.block,
            "dflash.mask_token_id": MASK,
            "dflash.target_layer_ids": list(naive.captured),
        }
    architecture = (
        architecture
        or {"llama.cpp": "dflash", "ik_llama.cpp": "dflash-draft", "lucebox": "qwen35-dflash-draft"}[dialect]
    )
    metadata = {f"{architecture}.{key}": value for key, value in (own | (keys or {})).items() if value is not None}
    if dialect == "llama.cpp":
        metadata["tokenizer.ggml.mask_token_id"] = MASK
    return gguf_files.write(path, architecture, metadata, tensors, kind)
