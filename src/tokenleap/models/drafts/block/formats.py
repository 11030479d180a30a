"""Converts every published kind of block draft to one layout: DeepSpec's tensor names and a flat config.

The result is itself a valid config, so a draft that was trained further can be saved in it.
"""

from dataclasses import replace
from typing import Any

from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.errors import CheckpointError
from tokenleap.models import layouts
from tokenleap.models.drafts.block import gguf_dialects
from tokenleap.models.drafts.eagle3.formats import is_eagle
from tokenleap.models.families import gemma4
from tokenleap.models.families.registry import self_description
from tokenleap.models.layers import FULL, SLIDING, Sizes
from tokenleap.models.rope import rope_config, with_draft_rope

FORMAT_KEY, FORMAT_VERSION = "tokenleap_format", 1  # The config of a draft that tokenleap trained has this key.

# What is refused, with the config keys that enable it and the parts of tensor names that indicate it.
_UNSUPPORTED = {
    "ALiBi": (("alibi", "use_alibi", "attention.max_alibi_bias"), ()),
    "a LoRA adapter": (("peft_type", "adapter.type"), ("lora_",)),
    "the Laguna backbone": (
        ("dflash.laguna", "dflash.context_kv_layer_norm"),
        ("aux_hidden_norm", "attn_gate", ".g_proj"),
    ),
    "the DeepSeek-V4 backbone": (
        ("hyper_connection.count", "hc_mult", "kv_lora_rank", "attention.kv_lora_rank"),
        ("main_proj", "hc_attn"),
    ),
}
_UNSUPPORTED_NAMES = {"laguna": "the Laguna backbone", "deepseek": "the DeepSeek-V4 backbone"}


def is_block_draft(checkpoint: Checkpoint) -> bool:
    """The related kinds that `standardise` refuses by name count too."""
    settings = checkpoint.config
    return not is_eagle(checkpoint) and (
        any(word in self_description(settings) for word in ("dflash", "dspark"))
        or any(key in settings for key in ("dflash_config", "dspark_config", "target_layer_ids"))
    )


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    _refuse_unsupported(checkpoint)
    if checkpoint.is_gguf:
        checkpoint = gguf_dialects.standardise(checkpoint)
    else:
        checkpoint = replace(checkpoint, config=_flat_config(checkpoint))
    config = checkpoint.config
    tensors = {_standard_name(name): tensor for name, tensor in checkpoint.tensors.items() if name != "t2d"}
    if not config.flag("rope_is_neox_style", True):
        head_dim = Sizes.of(config).head_dim
        rope_dims = int(head_dim * rope_config(config).number("partial_rotary_factor", 1.0)) // 2 * 2
        tensors = layouts.deinterleave_rope(tensors, head_dim, min(rope_dims, head_dim))
    return replace(checkpoint, config=config.overlaid({"rope_is_neox_style": True}), tensors=tensors)


def check_format_version(config: Config) -> None:
    if config.count(FORMAT_KEY, FORMAT_VERSION) > FORMAT_VERSION:
        config.refuse(FORMAT_KEY, "a later release of tokenleap wrote this draft; upgrade")


def _refuse_unsupported(checkpoint: Checkpoint) -> None:
    settings = checkpoint.config
    check_format_version(settings)
    inner = (
        layouts.architecture_config(checkpoint) if checkpoint.is_gguf else settings.section("transformer_layer_config")
    )
    places = [settings, inner, settings.section("dflash_config")]
    found = [what for word, what in _UNSUPPORTED_NAMES.items() if word in self_description(settings)]
    for what, (keys, parts) in _UNSUPPORTED.items():
        if any(place.get(key) for place in places for key in keys) or any(
            p in name for p in parts for name in checkpoint.tensors
        ):
            found.append(what)
    if not checkpoint.is_gguf and (checkpoint.path / "mask_embedding.pt").exists():
        found.append("a pickled mask vector (mask_embedding.pt)")
    if found:
        raise CheckpointError(
            f"{checkpoint.path} uses {found[0]}, which is not supported; use a DFlash or DSpark draft without it"
        )


def _flat_config(checkpoint: Checkpoint) -> Config:
    outer = checkpoint.config
    nested = ("transformer_layer_config", "dflash_config", "dspark_config")
    config = outer.with_defaults(outer.section(nested[0]).values)
    for key in nested[1:]:
        config = config.overlaid(outer.section(key).values)
    is_speculators = "speculators_model_type" in config or nested[0] in outer
    is_zlab = not is_speculators and nested[1] in outer
    is_gemma = "gemma4dspark" in self_description(outer) or config.text("model_type", "").startswith("gemma4")
    is_ours = FORMAT_KEY in config  # The config of our own draft says truly how it was trained.
    if not is_gemma:
        is_deepspec = "qwen3dspark" in self_description(outer) and not is_zlab
        config = with_draft_rope(config, whole_head=(is_speculators or is_deepspec) and not is_ours)
    changes: dict[str, Any] = {
        "sample_from_anchor": _anchor_predicts(config),
        "is_causal": config.get("is_causal", config.get("causal")),
    }
    if "aux_hidden_state_layer_ids" in config:  # These ids name the layer that a state enters.
        changes["target_layer_ids"] = [index - 1 for index in config.counts("aux_hidden_state_layer_ids")]
    if is_zlab and not is_ours and not any("embed_tokens" in name for name in checkpoint.tensors):
        changes["embeds_as_target"] = True  # The draft was trained on what the target's embedding layer returns.
    if is_speculators:
        changes["window_from_anchor"] = config.flag("window_from_anchor", True)
    if "swa_window_size" in config:
        changes["sliding_window"] = config.get("swa_window_size")
    if config.flag("use_swa", False):
        changes["layer_types"] = [SLIDING] * config.count("num_hidden_layers", high=4096)
    if is_gemma:
        changes |= _gemma_config(config)
    consumed = {
        *nested,
        "aux_hidden_state_layer_ids",
        "architectures",
        "auto_map",
        "speculators_model_type",
        "speculators_config",
    }
    kept = {key: value for key, value in config.values.items() if key not in consumed}
    return Config(kept | {"model_type": "qwen3"}, outer.origin).overlaid(changes)


def _anchor_predicts(config: Config) -> bool:
    """The weights do not show whether the anchor's row makes a proposal, so infer it from what saved them."""
    if "sample_from_anchor" in config:
        return config.flag("sample_from_anchor", False)
    if config.get("speculators_model_type") == "dspark":
        methods = config.section("speculators_config").get("proposal_methods")
        first = methods[0] if isinstance(methods, list) and methods and isinstance(methods[0], dict) else {}
        return bool(first.get("speculative_tokens") != config.count("block_size", 16) - 1)
    return "dspark" in self_description(config)


def _gemma_config(config: Config) -> dict[str, Any]:
    """A Gemma backbone has the target's config for global layers."""
    config = config.with_defaults(gemma4.DEFAULTS)
    sizes, ropes = gemma4.sizes_of(config, FULL), config.section("rope_parameters")
    return {
        "hidden_activation": config.get("hidden_activation"),
        "head_dim": sizes.head_dim,
        "num_key_value_heads": sizes.kv_heads,
        "rope_parameters": ropes.get(FULL, ropes.values or gemma4.ROPES[FULL]),
        "attention_scale": 1.0,
        "attention_value_norm": True,
        "input_embedding_scale": config.get("input_embedding_scale", sizes.hidden**0.5),
    }


def _standard_name(name: str) -> str:
    name = name.removeprefix("model.").replace("confidence_proj.", "confidence_head.proj.")
    return f"{name}.weight" if name.endswith("_codebook") else name
