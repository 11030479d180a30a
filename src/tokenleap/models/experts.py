"""Mixture-of-experts layers."""

import numpy as np

from tokenleap.backends.interface import Experts, Floats, Matrix, Ops, Tensor
from tokenleap.checkpoints.config import Config
from tokenleap.models.layers import GatedMlp, Sizes
from tokenleap.models.parameters import Parameters


def load_experts(params: Parameters, sizes: Sizes, width: int, top_k: int, normalise: bool, scales: Floats) -> Experts:
    """Takes one gated MLP per entry of `scales`, from any of the three layouts that checkpoints use.

    - One tensor per expert: `E.gate_proj.weight` and `E.up_proj.weight` [width, hidden], and `E.down_proj.weight`.
    - Stacked: `gate_proj` and `up_proj` [experts, width, hidden], and `down_proj` [experts, hidden, width].
    - Stacked and fused: `gate_up_proj` [experts, 2 * width, hidden] with the gate first, and `down_proj`.
    """
    num_experts, hidden = len(scales), sizes.hidden

    def matrices(name: str, outputs: int, inputs: int) -> list[Matrix]:
        if f"0.{name}.weight" in params:
            return [params.matrix(f"{expert}.{name}.weight", outputs, inputs) for expert in range(num_experts)]
        fused = name not in params and name != "down_proj"
        stride = 2 * outputs if fused else outputs
        start = outputs if fused and name == "up_proj" else 0
        tensor = params.take("gate_up_proj" if fused else name, num_experts, stride, inputs)
        return [params.adopt(tensor.rows(row, row + outputs)) for row in range(start, num_experts * stride, stride)]

    parts = (
        matrices("gate_proj", width, hidden),
        matrices("up_proj", width, hidden),
        matrices("down_proj", hidden, width),
    )
    experts = Experts(list(zip(*parts, strict=True)), top_k, normalise, params.weights.vector(scales), sizes.activation)
    params.usage.update({matrix: top_k / num_experts for part in parts for matrix in part})
    return experts


class RoutedMlp:
    """Qwen's and GLM's mixture of experts: [rows, hidden] -> [rows, hidden].

        weights = softmax(router(x)), or for GLM sigmoid(router(x))     [rows, experts]
        chosen = top_k(weights), or for GLM top_k(weights + bias)
        out = routed_scaling_factor * sum(weights[e] * expert_e(x) for e in chosen)

    With `norm_topk_prob`, the chosen weights are first divided by their sum. If there is a shared expert, its output is
    added: as it is for GLM, and times sigmoid(shared_gate(x)) for Qwen.
    """

    def __init__(self, params: Parameters, sizes: Sizes, config: Config, *, sigmoid: bool = False) -> None:
        num_experts = config.count("num_experts", high=4096)
        width, top_k = config.count("moe_intermediate_size"), config.count("num_experts_per_tok", high=num_experts)
        self.router = params.matrix("gate.weight", num_experts, sizes.hidden, "exact")
        self.bias = params.vector("gate.e_score_correction_bias", num_experts) if sigmoid else None
        scales = np.full(num_experts, config.number("routed_scaling_factor", 1.0), np.float32)
        normalise = config.flag("norm_topk_prob", False)
        self.experts = load_experts(params / "experts", sizes, width, top_k, normalise, scales)
        shared_width = config.count("shared_expert_intermediate_size", 0, low=0)
        name = "shared_experts" if "shared_experts.up_proj.weight" in params else "shared_expert"
        self.shared = GatedMlp(params / name, sizes, shared_width) if shared_width else None
        gated = shared_width and not sigmoid
        self.shared_gate = params.matrix("shared_expert_gate.weight", 1, sizes.hidden, "exact") if gated else None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        weights = ops.activate(ops.linear(x, self.router), "softmax" if self.bias is None else "sigmoid")
        scores = weights if self.bias is None else ops.add(weights, ops.constant(self.bias))
        out = ops.experts(x, self.experts, scores, weights)
        if self.shared is None:
            return out
        shared = self.shared(ops, x)
        if self.shared_gate is not None:
            shared = ops.multiply(shared, ops.activate(ops.linear(x, self.shared_gate), "sigmoid"))
        return ops.add(out, shared)
