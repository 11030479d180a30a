"""Mixtures of experts."""

import numpy as np

from tokenleap.backends.interface import Experts, Floats, Matrix, Ops, Tensor
from tokenleap.checkpoints.config import Config
from tokenleap.models.layers import GatedMlp, Sizes
from tokenleap.models.parameters import Parameters


def load_experts(params: Parameters, sizes: Sizes, width: int, count: int, normalise: bool, scales: Floats) -> Experts:
    """Checkpoints hold a tensor for each expert, or all in one, with gate and up joined or apart."""
    total, hidden = len(scales), sizes.hidden

    def matrices(name: str, outputs: int, inputs: int) -> list[Matrix]:
        if f"0.{name}.weight" in params:
            return [params.matrix(f"{expert}.{name}.weight", outputs, inputs) for expert in range(total)]
        joined = name not in params and name != "down_proj"
        stride, start = outputs * (1 + joined), outputs * (joined and name == "up_proj")
        tensor = params.take("gate_up_proj" if joined else name, total, stride, inputs)
        return [params.adopt(tensor.rows(at, at + outputs)) for at in range(start, total * stride, stride)]

    parts = (
        matrices("gate_proj", width, hidden),
        matrices("up_proj", width, hidden),
        matrices("down_proj", hidden, width),
    )
    experts = Experts(list(zip(*parts, strict=True)), count, normalise, params.weights.vector(scales), sizes.activation)
    params.usage.update({matrix: count / total for part in parts for matrix in part})
    return experts


class RoutedMlp:
    """Qwen's and GLM's: a router picks some experts for each token, and a shared one may serve them all."""

    def __init__(self, params: Parameters, sizes: Sizes, config: Config, *, sigmoid: bool = False) -> None:
        total = config.count("num_experts", high=4096)
        width, count = config.count("moe_intermediate_size"), config.count("num_experts_per_tok", high=total)
        self.router = params.matrix("gate.weight", total, sizes.hidden, "exact")
        # GLM's bias steers the choice of experts, and leaves their weights alone.
        self.bias = params.vector("gate.e_score_correction_bias", total) if sigmoid else None
        scales = np.full(total, config.number("routed_scaling_factor", 1.0), np.float32)
        self.experts = load_experts(
            params / "experts", sizes, width, count, config.flag("norm_topk_prob", False), scales
        )
        shared_width = config.count("shared_expert_intermediate_size", 0, low=0)
        name = "shared_experts" if "shared_experts.up_proj.weight" in params else "shared_expert"
        self.shared = GatedMlp(params / name, sizes, shared_width) if shared_width else None
        gated = shared_width and not sigmoid
        self.shared_gate = params.matrix("shared_expert_gate.weight", 1, sizes.hidden, "exact") if gated else None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        weight = preference = ops.activate(ops.linear(x, self.router), "softmax" if self.bias is None else "sigmoid")
        if self.bias is not None:
            preference = ops.add(weight, ops.constant(self.bias))
        out = ops.experts(x, self.experts, preference, weight)
        if self.shared is None:
            return out
        shared = self.shared(ops, x)
        if self.shared_gate is not None:
            shared = ops.multiply(shared, ops.activate(ops.linear(x, self.shared_gate), "sigmoid"))
        return ops.add(out, shared)
