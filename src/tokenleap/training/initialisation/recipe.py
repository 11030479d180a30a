"""Chooses a new draft's shape from its target and the amount of data, and initialises its weights."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenleap.models.loading import Model
from tokenleap.training.initialisation.attention import attend_to_previous_token
from tokenleap.training.options import TrainOptions

_DEFAULT_VOCABULARY = 16384


class Shape(NamedTuple):
    layers: int
    mlp_width: int
    block_size: int
    markov_rank: int
    markov_head: str
    vocabulary: int


def captured_layers(target: Model) -> list[int]:
    """The layers whose outputs the draft reads: an early one (token identity), a middle and a late one."""
    depth = target.network.sizes.layers
    return sorted({min(2, depth // 8), depth // 2, max(depth - 2, 0)})


def shape_for(method: str, target: Model, options: TrainOptions, num_tokens: int) -> Shape:
    """More data allows a larger draft. Blocks are short on a CPU, where every verified row costs time."""
    hidden, vocab_size, on_cpu = target.network.sizes.hidden, target.network.vocab_size, options.device.endswith("cpu")
    large_data = num_tokens > 5e6
    proposals = 3 if on_cpu or method == "mtp" else 7
    vocabulary = options.vocabulary or _DEFAULT_VOCABULARY * (2 if vocab_size > 1e5 else 1)
    layers = 3 if num_tokens > 5e7 else 2 if large_data else 1
    return Shape(
        layers=options.layers or (1 if method == "mtp" else layers),
        mlp_width=options.mlp_width or hidden * (3 if large_data else 2),
        block_size=options.block_size or proposals + (method == "dflash"),  # DFlash's anchor row proposes nothing.
        markov_rank=options.markov_rank or min(256 if large_data else 128, hidden),
        markov_head=options.markov_head or "vanilla",
        vocabulary=vocab_size if method == "dflash" else min(vocabulary, vocab_size),
    )


def new_draft(
    method: str, target: Model, shape: Shape, captured: list[int], frequencies: np.ndarray, features: Tensor, seed: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a config and tensors in the standard layout.

    `frequencies` [vocab_size] choose the reduced vocabulary, and `features` [rows, captured * hidden] are sample
    inputs.
    """
    network, generator = target.network, torch.Generator().manual_seed(seed)
    hidden, head_dim = network.sizes.hidden, 64 if network.sizes.hidden < 2048 else 128
    heads = max(hidden // head_dim, 1)
    kv_heads = next(heads // group for group in (3, 4, 2, 1) if heads % group == 0)

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator) * gain / math.sqrt(inputs)

    def layer(prefix: str) -> dict[str, Tensor]:
        tensors = {f"{name}_layernorm": torch.ones(hidden) for name in ("input", "post_attention")}
        tensors |= {f"self_attn.{name}_norm": torch.ones(head_dim) for name in "qk"}
        tensors |= {
            f"self_attn.{name}_proj": matrix(count * head_dim, hidden)
            for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        }
        tensors |= {f"mlp.{name}_proj": matrix(shape.mlp_width, hidden) for name in ("gate", "up")}
        tensors |= {
            "self_attn.o_proj": matrix(hidden, heads * head_dim, 0.1),
            "mlp.down_proj": matrix(hidden, shape.mlp_width, 0.1),
        }
        return {f"{prefix}.{name}.weight": values for name, values in tensors.items()}

    config: dict[str, Any] = {
        "model_type": "qwen3",
        "vocab_size": network.vocab_size,
        "hidden_size": hidden,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": network.max_context,
    }
    by_frequency = np.argsort(-frequencies, kind="stable")
    ids = np.sort(by_frequency[: shape.vocabulary])
    tensors = {} if len(ids) == len(frequencies) else {"d2t": torch.tensor(ids - np.arange(len(ids)))}
    # The draft shares the target's LM head, so its final norm starts from the target's.
    final_norm = torch.tensor(target.backend.runtime(1).to_numpy(network.norm.weight)).flatten()
    final_norm *= network.logit_scale / 2
    if method == "mtp":
        if tensors:
            tensors["mtp.lm_head.weight"] = head_rows(target, ids)
        tensors |= {f"mtp.pre_fc_norm_{name}.weight": torch.ones(hidden) for name in ("embedding", "hidden")}
        tensors |= layer("mtp.layers.0") | {
            "mtp.fc.weight": matrix(hidden, 2 * hidden, 0.5),
            "mtp.norm.weight": final_norm,
        }
        return config | {"architectures": ["MtpDraftModel"], "mtp_num_hidden_layers": 1}, tensors

    config |= {
        "block_size": shape.block_size,
        "mask_token_id": _mask_token(target, frequencies),
        "target_layer_ids": captured,
    }
    config |= {"num_target_layers": network.sizes.layers, "sample_from_anchor": method == "dspark"}
    tensors |= {
        "fc.weight": matrix(hidden, len(captured) * hidden),
        "hidden_norm.weight": torch.ones(hidden),
        "norm.weight": final_norm,
    }
    for index in range(shape.layers):
        tensors |= layer(f"layers.{index}")
    embedding = torch.tensor(network.embedding.source.read_floats())
    typical = np.concatenate([by_frequency[:3000], [config["mask_token_id"]] * 1000])
    attend_to_previous_token(config, tensors, features, embedding[typical])
    if method == "dspark":
        rank = shape.markov_rank
        config |= {"markov_rank": rank, "markov_head_type": shape.markov_head}
        tensors |= {
            "markov_head.markov_w1.weight": _principal_components(embedding, rank, by_frequency),
            "markov_head.markov_w2.weight": torch.zeros(len(ids), rank),
            "confidence_head.proj.weight": torch.zeros(1, hidden + rank),
            "confidence_head.proj.bias": torch.zeros(1),
        }
        if shape.markov_head == "gated":
            tensors["markov_head.gate_proj.weight"] = matrix(rank, hidden + rank)
            tensors["markov_head.gate_proj.bias"] = torch.zeros(rank)
        elif shape.markov_head == "rnn":
            tensors["markov_head.joint_proj.weight"] = matrix(3 * rank, hidden + 2 * rank)
            tensors["markov_head.joint_proj.bias"] = torch.zeros(3 * rank)
    return config, tensors


def head_rows(target: Model, ids: np.ndarray) -> Tensor:
    """[len(ids), hidden]: those tokens' rows of the target's LM head."""
    return torch.tensor(target.network.head.source.reordered(ids).read_floats())


def _mask_token(target: Model, frequencies: np.ndarray) -> int:
    """The rarest added token that the chat template does not use, or failing that the rarest token."""
    tokenizer = target.tokenizer
    template = target.template.source if target.template else ""
    added = [
        token for token, entry in tokenizer.core.get_added_tokens_decoder().items() if entry.content not in template
    ]
    spare = [
        token
        for token in added
        if token < len(frequencies) and token not in (*tokenizer.end_tokens, tokenizer.start_token)
    ]
    return min(reversed(spare or range(len(frequencies))), key=frequencies.__getitem__)


def _principal_components(table: Tensor, rank: int, by_frequency: np.ndarray) -> Tensor:
    """[vocab_size, rank]: embeddings projected on common tokens' principal axes, so similar tokens start close."""
    common = table[by_frequency[:4096]]
    _, _, axes = torch.linalg.svd(common - common.mean(0), full_matrices=False)
    components = torch.nn.functional.pad((table - common.mean(0)) @ axes[:rank].T, (0, max(rank - len(axes), 0)))
    return components / components.std(0).clamp(min=1e-6) / 2
