"""Initialises a new block draft to attend to the end of its context, which takes many steps to learn otherwise."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_RIDGE = 30.0
_QK_NORM_GAIN = 1.5
_RANDOM_WEIGHT = 0.4  # This share of the random weights is kept, so that attention by content can still be learnt.


def attend_to_previous_token(
    config: dict[str, Any], tensors: dict[str, Tensor], features: Tensor, embeddings: Tensor
) -> None:
    """Changes `fc` and each layer's query and key weights in `tensors`, in place.

    `features` [rows, captured * hidden] are typical inputs of `fc`, and `embeddings` [rows, hidden] typical block
    rows. Linear probes fitted on them give context rows a constant key, and block rows a constant query in the first
    head of each KV group. The query is the key rotated back one position, so with RoPE the score at distance d is
    proportional to sum_i cos((d - 1) * inv_freq[i]), which peaks at d = 1.
    """
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    fc = tensors["fc.weight"].mul_(0.5)
    fc[:, -hidden:] += torch.eye(hidden)  # The deepest captured state passes through.
    context, block = (functional.rms_norm(rows, [hidden]) for rows in (features @ fc.T, embeddings))
    is_context = _ridge_regression(
        torch.cat([context, block]), torch.cat([torch.ones(len(context)), -torch.ones(len(block))])
    )
    is_block = _ridge_regression(block, torch.ones(len(block)))

    inv_freq = config["rope_theta"] ** -torch.linspace(0, 1, head_dim // 2 + 1)[:-1]
    used = ((inv_freq > 0.01) & (inv_freq < 0.8)).float()
    used *= (head_dim / used.sum()).sqrt()
    key, query = torch.cat([used, 0 * used]), torch.cat([used * inv_freq.cos(), -used * inv_freq.sin()])
    for layer in range(config["num_hidden_layers"]):
        for name, pattern, probe in (("k", key, is_context), ("q", query, is_block)):
            prefix = f"layers.{layer}.self_attn.{name}"
            groups = tensors[f"{prefix}_proj.weight"].view(config["num_key_value_heads"], -1, head_dim, hidden)
            groups[:, 0] = _RANDOM_WEIGHT * groups[:, 0] + torch.outer(pattern, probe)
            tensors[f"{prefix}_norm.weight"] *= _QK_NORM_GAIN


def _ridge_regression(rows: Tensor, targets: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.solve(rows.T @ rows + _RIDGE * torch.eye(rows.shape[1]), rows.T @ targets)
    return solution
