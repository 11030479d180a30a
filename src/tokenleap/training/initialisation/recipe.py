"""Sizes a new draft for its target and its budget, and gives it its first weights."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenleap.models.loading import Model
from tokenleap.training.initialisation.attention import look_back
from tokenleap.training.options import TrainOptions

_USUAL_VOCABULARY = 16384


class Shape(NamedTuple):
    layers: int
    mlp_width: int
    block_size: int
    markov_rank: int
    markov_head: str
    vocabulary: int


def captured_layers(target: Model) -> list[int]:
    """The layers that the states leave: early for the tokens themselves, and late for what the target means to say."""
    depth = target.network.sizes.layers
    return sorted({min(2, depth // 8), depth // 2, max(depth - 2, 0)})


def shape_for(method: str, target: Model, options: TrainOptions, num_tokens: int) -> Shape:
    """A larger draft needs more text to learn from. On a CPU every proposal costs time, so its block is short."""
    hidden, vocab_size, on_cpu = target.network.sizes.hidden, target.network.vocab_size, options.device.endswith("cpu")
    plenty = num_tokens > 5e6
    proposals = 3 if on_cpu or method == "mtp" else 7
    return Shape(
        options.layers or (1 if method == "mtp" else 1 + plenty + (num_tokens > 5e7)),
        options.mlp_width or hidden * (2 + plenty),
        options.block_size or proposals + (method == "dflash"),
        options.markov_rank or min(256 if plenty else 128, hidden),
        options.markov_head or "vanilla",
        vocab_size
        if method == "dflash"
        else min(options.vocabulary or _USUAL_VOCABULARY * (1 + (vocab_size > 1e5)), vocab_size),
    )


def new_draft(
    method: str, target: Model, shape: Shape, captured: list[int], mass: np.ndarray, features: Tensor, seed: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its config and its tensors. `mass` is how common each token is, and `features` are some rows of its input."""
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
    commonest = np.argsort(-mass, kind="stable")
    ids = np.sort(commonest[: shape.vocabulary])
    tensors = {} if len(ids) == len(mass) else {"d2t": torch.tensor(ids - np.arange(len(ids)))}
    # The head is the target's, so the draft's output should start at the size of the target's.
    final_norm = torch.tensor(target.backend.runtime(1).to_numpy(network.norm.weight)).flatten() / 2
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
        "mask_token_id": _rarest_token(target, mass),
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
    usual = np.concatenate([commonest[:3000], [config["mask_token_id"]] * 1000])
    look_back(config, tensors, features, embedding[usual])
    if method == "dspark":
        rank = shape.markov_rank
        config |= {"markov_rank": rank, "markov_head_type": shape.markov_head}
        tensors |= {
            "markov_head.markov_w1.weight": _principal_parts(embedding, rank, commonest),
            "markov_head.markov_w2.weight": torch.zeros(len(ids), rank),
        }
        tensors |= {
            "confidence_head.proj.weight": torch.zeros(1, hidden + rank),
            "confidence_head.proj.bias": torch.zeros(1),
        }
        if extra := {"gated": ("gate", rank, hidden + rank), "rnn": ("joint", 3 * rank, hidden + 2 * rank)}.get(
            shape.markov_head
        ):
            tensors |= {
                f"markov_head.{extra[0]}_proj.weight": matrix(*extra[1:]),
                f"markov_head.{extra[0]}_proj.bias": torch.zeros(extra[1]),
            }
    return config, tensors


def head_rows(target: Model, ids: np.ndarray) -> Tensor:
    return torch.tensor(target.network.head.source.reordered(ids).read_floats())


def _rarest_token(target: Model, mass: np.ndarray) -> int:
    """For the mask: a token that will not be mistaken for text."""
    tokenizer = target.tokenizer
    said = target.template.source if target.template else ""
    added = [token for token, entry in tokenizer.core.get_added_tokens_decoder().items() if entry.content not in said]
    spare = [
        token for token in added if token < len(mass) and token not in (*tokenizer.end_tokens, tokenizer.start_token)
    ]
    return min(reversed(spare or range(len(mass))), key=mass.__getitem__)


def _principal_parts(table: Tensor, rank: int, commonest: np.ndarray) -> Tensor:
    """The embedding along the axes on which common tokens differ most, so that like tokens start alike."""
    common = table[commonest[:4096]]
    _, _, axes = torch.linalg.svd(common - common.mean(0), full_matrices=False)
    parts = torch.nn.functional.pad((table - common.mean(0)) @ axes[:rank].T, (0, max(rank - len(axes), 0)))
    return parts / parts.std(0).clamp(min=1e-6) / 2
