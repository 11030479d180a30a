"""Writes a block draft as llama.cpp reads it."""

import json
from pathlib import Path

import gguf
import numpy as np

from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.errors import OptionError
from tokenleap.models.drafts.block import gguf_dialects
from tokenleap.models.drafts.block.network import BlockCheckpoint
from tokenleap.models.layouts import gguf_name
from tokenleap.models.loading import Model
from tokenleap.models.rope import rope_config


def check_gguf_support(draft: BlockCheckpoint) -> None:
    """Refuses a draft with a feature that llama.cpp's format lacks, or that `write_gguf` does not write."""
    config, markov, rope = draft.config, draft.heads_outline.markov, rope_config(draft.config)
    unsupported = {
        "a gated or recurrent Markov head": markov and markov.kind != "vanilla",
        "sliding layers": "sliding_attention" in config.get("layer_types", []),
        "a Gemma backbone": config.get("attention_value_norm"),
        "scaled or partial RoPE": rope.get("rope_type", rope.get("type", "default")) != "default"
        or rope.get("partial_rotary_factor", 1) < 1,
        "a second RoPE base": draft.outline.rope is not draft.outline.context_rope,
    }
    if found := [what for what, present in unsupported.items() if present]:
        raise OptionError(
            f"gguf cannot be used with {draft.name}, which has {found[0]}; convert the result with llama.cpp instead"
        )


def write_gguf(path: Path, folder: Checkpoint, target: Model) -> None:
    draft = BlockCheckpoint(folder)
    config, sizes, heads = draft.config, draft.outline.sizes, draft.heads_outline
    writer = gguf.GGUFWriter(path, "dflash")
    values = {key: config.get(ours) for key, ours in gguf_dialects.KEYS.items()} | {
        "context_length": target.network.max_context,
        "embedding_length": sizes.hidden,
        "block_count": sizes.layers,
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_dim,
        "attention.value_length": sizes.head_dim,
        "attention.layer_norm_rms_epsilon": sizes.epsilon,
        "attention.causal": config.get("is_causal"),
        "rope.freq_base": rope_config(config).number("rope_theta", 10000.0),
        "final_logit_softcapping": heads.logit_cap or None,
        "selector_rank": config.get("selector_rank"),
        "has_confidence_head": heads.confidence is not None,
        "target_layers": draft.captured_states(target),
    }
    for key, value in values.items():
        if value is not None:
            kind = (
                gguf.GGUFValueType.UINT32
                if type(value) is int and "scale" not in key
                else gguf.GGUFValueType.get_type(value)
            )
            writer.add_key_value(f"dflash.{key}", value, kind)
    _add_vocabulary(writer, target)
    writer.add_mask_token_id(heads.mask_token)

    tensors = {name: stored for name, stored in draft.standard.tensors.items() if name != "d2t"}
    if heads.token_ids is not None:
        writer.add_tensor("d2t", heads.token_ids.astype(np.int64))
        tensors.setdefault("lm_head.weight", target.network.head.source.reordered(heads.token_ids))
    for name, stored in tensors.items():
        floats = stored.read_floats().reshape(stored.shape)
        is_matrix = floats.ndim == 2 and len(floats) > 1
        dtype = gguf.GGMLQuantizationType.BF16 if is_matrix else gguf.GGMLQuantizationType.F32
        name = gguf_name(name, gguf_dialects.LLAMA_CPP_NAMES, gguf_dialects.LAYER_NAMES)
        writer.add_tensor(name, gguf.quantize(floats, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, target: Model) -> None:
    """llama.cpp requires a draft to carry its target's vocabulary, though a draft never tokenises."""
    core = target.tokenizer.core
    tokens = [core.id_to_token(token) or f"[PAD{token}]" for token in range(target.network.vocab_size)]
    special = {token for token, entry in core.get_added_tokens_decoder().items() if entry.special}
    merges = json.loads(core.to_str())["model"].get("merges", [])
    writer.add_tokenizer_model(target.checkpoint.config.get("tokenizer.ggml.model", "gpt2"))
    writer.add_tokenizer_pre(target.checkpoint.config.get("tokenizer.ggml.pre", "gpt-2"))
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in range(len(tokens))]
    )
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
