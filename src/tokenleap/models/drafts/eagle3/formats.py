"""Converts every published kind of EAGLE-3 draft to one layout: speculators' tensor names and a flat config.

In it, `captured_states` lists the target's states as `Network.forward` numbers them: state i enters layer i.
"""

import re
from dataclasses import replace

from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.errors import CheckpointError
from tokenleap.models import layouts
from tokenleap.models.families.llama import with_neox_rope
from tokenleap.models.families.registry import self_description
from tokenleap.models.rope import rope_config, with_draft_rope

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_OWN_NORM = re.compile(r"(model\.)?(midlayer|layers\.0)\.hidden_norm\.weight|blk\.0\.attn_norm_2\.weight")
# GGUF's d2t holds ids, whereas safetensors' holds offsets.
_GGUF_NAMES = {"fc": "fc", "enc.output_norm": "input_norm", "d2t": "draft_token_ids"}


def is_eagle(checkpoint: Checkpoint) -> bool:
    """The related kinds that `standardise` refuses count too. Some configs say no more than Llama's does."""
    return "eagle" in self_description(checkpoint.config) or any(map(_OWN_NORM.fullmatch, checkpoint.tensors))


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    description = self_description(checkpoint.config)
    if not any(map(_OWN_NORM.fullmatch, checkpoint.tensors)):
        raise CheckpointError(f"{checkpoint.path} has no hidden_norm, as in EAGLE-1 and EAGLE-2; use an EAGLE-3 draft")
    for word, what in (("peagle", "parallel drafting (P-EAGLE)"), ("gemma4eagle", "the Gemma 4 backbone")):
        if word in description:
            raise CheckpointError(f"{checkpoint.path} uses {what}, which is not supported; use another EAGLE-3 draft")
    layouts.check_supported(checkpoint)
    if checkpoint.is_gguf:
        standard = _from_gguf(checkpoint)
    else:
        standard = replace(checkpoint, config=_flat_config(checkpoint.config))
    tensors = {re.sub(r"^(model\.)?midlayer\.", "layers.0.", name): each for name, each in standard.tensors.items()}
    return replace(standard, tensors={name.removeprefix("model."): each for name, each in tensors.items()})


def _flat_config(outer: Config) -> Config:
    nested = outer.section("eagle_config")
    config = outer.with_defaults(outer.section("transformer_layer_config").values).with_defaults(nested.values)
    states = config.counts(_LAYER_IDS, [])
    if _LAYER_IDS not in outer:  # SpecForge and DeepSpec count the layer that a state leaves.
        states = [index + 1 for index in states or config.counts("target_layer_ids", [], low=-1)]
    if "transformer_layer_config" in outer or "target_layer_ids" in outer:
        config = with_draft_rope(config, whole_head="mrope_section" not in rope_config(config))
    return config.overlaid({"captured_states": states})


def _from_gguf(checkpoint: Checkpoint) -> Checkpoint:
    own = layouts.architecture_config(checkpoint)
    config = {key: own.get(key) for key in ("norm_before_residual", "norm_before_fc", "target_hidden_size")}
    config["captured_states"] = own.get("target_layers")
    config["vocab_size"] = len(checkpoint.config.texts("tokenizer.ggml.tokens", [])) or None
    names = {"attn_norm_2": "hidden_norm"}
    return with_neox_rope(layouts.from_gguf(checkpoint, config=config, names=_GGUF_NAMES, layer_names=names))
