"""Writes a draft as config.json and model.safetensors, in the published layout of its method."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tokenleap.files import replacing
from tokenleap.models.drafts.block.formats import FORMAT_KEY, FORMAT_VERSION
from tokenleap.models.loading import Model
from tokenleap.training.initialisation.recipe import head_rows

# The keys that z-lab's layout nests under `dflash_config`.
_DFLASH_KEYS = (
    "mask_token_id",
    "input_embedding_scale",
    "target_layer_ids",
    "conv_kernel_size",
    "conv_group_size",
    "selector_rank",
    "selector_top_k",
)
# The keys that speculators' layout nests under `transformer_layer_config`.
_TRANSFORMER_KEYS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "rope_theta", "rope_parameters", "rope_scaling",
    "max_position_embeddings", "layer_types", "sliding_window", "use_sliding_window", "attention_bias",
)  # fmt: skip


def write_folder(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    with replacing(folder / "model.safetensors") as file:
        file.write(
            safetensors.torch.save({name: values.contiguous() for name, values in tensors.items()}, {"format": "pt"})
        )
    with replacing(folder / "config.json") as file:
        file.write(json.dumps(config, indent=2).encode() + b"\n")


def export(
    folder: Path,
    method: str,
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    token_ids: np.ndarray | None,
    target: Model,
    compact: bool,
) -> None:
    """`config` and `tensors` are in the standard layout. `compact` leaves out a head that tokenleap can rebuild."""
    tensors = {name: values.bfloat16() for name, values in tensors.items()}
    if token_ids is not None:
        tensors["d2t"] = torch.tensor(token_ids - np.arange(len(token_ids)))
    config = {key: value for key, value in config.items() if key not in ("torch_dtype", "transformers_version")}
    if method == "mtp":
        config |= {"architectures": ["MtpDraftModel"]}
    elif token_ids is not None:
        config = _speculators_config(config, method, len(token_ids), target.name)
        if not compact:
            tensors["t2d"] = torch.isin(torch.arange(target.network.vocab_size), torch.tensor(token_ids))
            tensors.setdefault("lm_head.weight", head_rows(target, token_ids).bfloat16())
    elif method == "dspark":
        config |= {"architectures": ["Qwen3DSparkModel"], **_confidence_keys(config, tensors)}
    else:
        name = "DFlash2DraftModel" if "selector_top_k" in config else "DFlashDraftModel"
        config = config | {
            "architectures": [name],
            "dflash_config": {key: config[key] for key in _DFLASH_KEYS if key in config},
        }
    if "speculators_model_type" in config and method == "dspark":
        config |= _confidence_keys(config["transformer_layer_config"], tensors)
    write_folder(folder, config | {"dtype": "bfloat16", FORMAT_KEY: FORMAT_VERSION}, tensors)


def _confidence_keys(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, bool]:
    head = tensors.get("confidence_head.proj.weight")
    return {
        "enable_confidence_head": head is not None,
        "confidence_head_with_markov": head is not None and head.numel() > config["hidden_size"],
    }


def _speculators_config(config: dict[str, Any], method: str, vocabulary: int, target: str) -> dict[str, Any]:
    """The config in the speculators library's layout, the only published one with a reduced vocabulary."""
    outer = {key: value for key, value in config.items() if key not in (*_TRANSFORMER_KEYS, "target_layer_ids")}
    proposals = config["block_size"] - (not config["sample_from_anchor"])
    return outer | {
        "architectures": ["DSparkDraftModel" if method == "dspark" else "DFlashDraftModel"],
        "speculators_model_type": method,
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": proposals}],
            "verifier": {"name_or_path": target, "architectures": []},
        },
        "transformer_layer_config": {key: config[key] for key in _TRANSFORMER_KEYS if key in config},
        "aux_hidden_state_layer_ids": [layer + 1 for layer in config["target_layer_ids"]],
        "draft_vocab_size": vocabulary,
    }
