"""Wires a new block draft to look at the last rows of its context, which would take it many steps to learn."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_RIDGE = 30.0
_SHARPNESS = 1.5
_RANDOM_SHARE = 0.4  # of the random start that is kept, for learning to attend by content


def look_back(config: dict[str, Any], tensors: dict[str, Tensor], features: Tensor, embeddings: Tensor) -> None:
    """`features` are rows as `fc` will get them, and `embeddings` rows as a block will have them.

    One head for each key gets a constant query, and the context's rows a constant key. Under the rotary embedding their
    product is then highest one position back.
    """
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    fc = tensors["fc.weight"].mul_(0.5)
    fc[:, -hidden:] += torch.eye(hidden)  # the latest state passes through
    context, block = (functional.rms_norm(rows, [hidden]) for rows in (features @ fc.T, embeddings))
    is_context = _fitted(torch.cat([context, block]), torch.cat([torch.ones(len(context)), -torch.ones(len(block))]))
    is_block = _fitted(block, torch.ones(len(block)))

    speeds = config["rope_theta"] ** -torch.linspace(0, 1, head_dim // 2 + 1)[:-1]
    used = ((speeds > 0.01) & (speeds < 0.8)).float()
    used *= (head_dim / used.sum()).sqrt()
    key, query = torch.cat([used, 0 * used]), torch.cat([used * speeds.cos(), -used * speeds.sin()])
    for layer in range(config["num_hidden_layers"]):
        for name, pattern, reader in (("k", key, is_context), ("q", query, is_block)):
            at = f"layers.{layer}.self_attn.{name}"
            groups = tensors[f"{at}_proj.weight"].view(config["num_key_value_heads"], -1, head_dim, hidden)
            groups[:, 0] = _RANDOM_SHARE * groups[:, 0] + torch.outer(pattern, reader)
            tensors[f"{at}_norm.weight"] *= _SHARPNESS


def _fitted(rows: Tensor, wanted: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.solve(rows.T @ rows + _RIDGE * torch.eye(rows.shape[1]), rows.T @ wanted)
    return solution
