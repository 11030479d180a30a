"""Qwen3.5 and 3.6, dense and with experts: most layers use the gated delta rule, and every fourth gated attention."""

from dataclasses import replace

import numpy as np

from tokenleap.backends.cache import CacheSpec, DeltaSpec, HistorySpec
from tokenleap.backends.interface import Context, Ops, Tensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.experts import RoutedMlp
from tokenleap.models.layers import (
    Attention,
    AttentionStyle,
    GatedMlp,
    Layer,
    Linear,
    Mixer,
    Norm,
    Sizes,
    read_layer_types,
)
from tokenleap.models.parameters import Parameters

_GGUF_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv_gate": "linear_attn.in_proj_qkvz",
    "ssm_beta_alpha": "linear_attn.in_proj_ba",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.rate",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


class GatedDelta:
    def __init__(self, params: Parameters, sizes: Sizes, config: Config, specs: list[CacheSpec]) -> None:
        heads, key_heads = (config.count(f"linear_num_{kind}_heads", high=4096) for kind in ("value", "key"))
        key_dim, value_dim = (config.count(f"linear_{kind}_head_dim", high=4096) for kind in ("key", "value"))
        if heads % key_heads or key_dim % 4 or value_dim % 16:
            config.refuse("linear_value_head_dim", "key heads must divide value heads, with sizes in multiples of 16")
        taps = config.count("linear_conv_kernel_dim", high=64)
        self.keys, self.channels = key_heads * key_dim, 2 * key_heads * key_dim + heads * value_dim
        self.tiled = config.flag("tiled_value_heads", False)
        self.activation = sizes.activation
        self.cache_layer = len(specs)
        specs += [HistorySpec(self.channels, taps - 1), DeltaSpec(heads, key_dim, value_dim)]

        self.qkv = Linear(params / "in_proj_qkv", self.channels, sizes.hidden)
        self.gate = Linear(params / "in_proj_z", heads * value_dim, sizes.hidden)
        self.step = params.matrix("in_proj_a.weight", heads, sizes.hidden, "exact")
        self.beta = params.matrix("in_proj_b.weight", heads, sizes.hidden, "exact")
        self.step_bias = params.vector("dt_bias", heads)
        self.rate = params.weights.vector(
            params.floats("rate", heads) if "rate" in params else -np.exp(params.floats("A_log", heads))
        )
        self.taps = params.weights.vector(params.floats("conv1d.weight", self.channels, taps).T)
        # Keys and queries get unit length, which is an RMS norm over the square root of their size.
        unit = replace(sizes, epsilon=1e-6 / key_dim)
        self.q_norm, self.k_norm = Norm(params, unit, key_dim, 1 / key_dim), Norm(params, unit, key_dim, key_dim**-0.5)
        self.norm = Norm(params / "norm", replace(sizes, centred_norms=False), value_dim)
        self.out = Linear(params / "out_proj", sizes.hidden, heads * value_dim)

    def __call__(self, ops: Ops, context: Context, x: Tensor, cos_sin: Tensor) -> Tensor:
        qkv, gate = self.qkv(ops, x), self.gate(ops, x)
        step = ops.activate(ops.linear(x, self.step, self.step_bias), "softplus")
        beta = ops.activate(ops.linear(x, self.beta), "sigmoid")
        qkv = ops.activate(ops.convolve(context, self.cache_layer, qkv, self.taps), self.activation)
        q = self.q_norm(ops, ops.columns(qkv, 0, self.keys))
        k = self.k_norm(ops, ops.columns(qkv, self.keys, 2 * self.keys))
        v = ops.columns(qkv, 2 * self.keys, self.channels)
        log_decay = ops.multiply(step, ops.constant(self.rate))
        out = ops.delta_rule(context, self.cache_layer + 1, q, k, v, log_decay, beta, self.tiled)
        return self.out(ops, ops.activate(gate, "silu", self.norm(ops, out)))


def build_layer(config: Config, params: Parameters, index: int, specs: list[CacheSpec]) -> Layer:
    """The layer after the last is the multi-token prediction head's, which always has attention."""
    sizes, interval = Sizes.of(config), config.count("full_attention_interval", 4)
    if not config.flag("attn_output_gate", True):
        config.refuse("attn_output_gate", "only gated attention is supported")
    if config.counts("mlp_only_layers", []):
        config.refuse("mlp_only_layers", "all layers must have the same kind of MLP")
    config.text("output_gate_type", "silu", among=["silu", "swish"])
    usual = ["linear_attention" if (i + 1) % interval else "full_attention" for i in range(sizes.layers)]
    mixer: Mixer
    if index < sizes.layers and read_layer_types(config, usual, "linear_attention")[index] == "linear_attention":
        mixer = GatedDelta(params / "linear_attn", sizes, config, specs)
    else:
        mixer = Attention(params / "self_attn", sizes, AttentionStyle(qk_norm=True, gated=True), specs)
    if config.get("num_experts"):
        return Layer(params, sizes, mixer, RoutedMlp(params / "mlp", sizes, config.overlaid({"norm_topk_prob": True})))
    return Layer(params, sizes, mixer, GatedMlp(params / "mlp", sizes, config.count("intermediate_size")))


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.is_gguf:
        return layouts.text_model(checkpoint, centred_norms=True, partial_rotary_factor=0.25, head_dim=256)
    own = layouts.architecture_config(checkpoint)
    heads, values = own.count("ssm.time_step_rank"), own.count("ssm.inner_size")
    key_heads, key_dim = own.count("ssm.group_count"), own.count("ssm.state_size")
    config = {
        "linear_conv_kernel_dim": own.get("ssm.conv_kernel"),
        "linear_key_head_dim": key_dim,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": values // heads,
        "full_attention_interval": own.get("full_attention_interval"),
        "layer_types": layouts.layer_types_from_flags(own, "attention.recurrent_layers", "linear_attention"),
        "tiled_value_heads": True,
        "attn_output_gate": True,
    }
    # Both kinds of layer may have a tensor of this name.
    recurrent = {name.removesuffix("ssm_a") + "attn_qkv.weight" for name in checkpoint.tensors}
    tensors = {
        name.replace("attn_qkv", "linear_attn.in_proj_qkv") if name in recurrent else name: tensor
        for name, tensor in checkpoint.tensors.items()
    }
    checkpoint = layouts.from_gguf(replace(checkpoint, tensors=tensors), config=config, layer_names=_GGUF_NAMES)
    inputs = {"in_proj_qkv": 2 * key_heads * key_dim + values, "in_proj_z": values}
    tensors = layouts.split_fused(checkpoint.tensors, "in_proj_qkvz", inputs)
    return replace(checkpoint, tensors=layouts.split_fused(tensors, "in_proj_ba", {"in_proj_b": 1, "in_proj_a": 1}))
