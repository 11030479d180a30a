"""gpt-oss: attention with sinks, sliding in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.conversions import mxfp4, transposed
from tokenleap.backends.interface import AttentionMask, Floats, Ops, Tensor
from tokenleap.backends.stored import StoredTensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.errors import CheckpointError
from tokenleap.models import layouts
from tokenleap.models.decoder import Decoder
from tokenleap.models.experts import ExpertTensors, expert_tensors, load_experts
from tokenleap.models.families.family import Family
from tokenleap.models.layers import Attention, AttentionStyle, Layer, Sizes, every_nth_is_full, read_layer_types
from tokenleap.models.parameters import Parameters

_GGUF_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.attention_sink_bias",
    "ffn_gate_inp": "mlp.router",
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in ("gate", "up", "down")},
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True)
class GptOssConfig:
    num_experts: Annotated[int, range(1, 4097)]
    intermediate_size: int
    num_experts_per_tok: int = 4
    sliding_window: int = 128
    swiglu_limit: float = 7.0

    def check(self, config: Config) -> None:
        config.count("num_experts_per_tok", 4, high=self.num_experts)
        if config.number("swiglu_alpha", 1.702) != 1.702:
            config.refuse("swiglu_alpha", "only 1.702 is supported")


class GptOssMlp:
    """The top_k experts by router(x), weighted by a softmax over their scores: [rows, hidden] -> [rows, hidden]."""

    def __init__(self, params: Parameters, sizes: Sizes, own: GptOssConfig) -> None:
        count = own.num_experts
        self.router = params.matrix("router.weight", count, sizes.hidden, "exact")
        self.router_bias = params.vector("router.bias", count)
        tensors, biases = _stored_experts(params / "experts", count, own.intermediate_size, sizes.hidden)
        experts = load_experts(params, sizes, tensors, own.num_experts_per_tok, True, np.ones(count, np.float32))
        self.experts = replace(experts, biases=params.weights.vector(np.hstack(biases)), limit=own.swiglu_limit)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        scores = ops.linear(x, self.router, self.router_bias)
        return ops.experts(x, self.experts, scores, ops.activate(scores, "softmax"))


def _stored_experts(params: Parameters, count: int, width: int, hidden: int) -> tuple[ExpertTensors, list[Floats]]:
    """The matrices and the biases of gate, up and down. In safetensors, the rows of gate and up alternate."""
    down_bias = params.floats("down_proj_bias", count, hidden)
    if "gate_proj_bias" in params:
        biases = [params.floats(f"{part}_proj_bias", count, width) for part in ("gate", "up")]
        return expert_tensors(params, count, width, hidden), [*biases, down_bias]
    fused = _matrices(params, "gate_up_proj", count, 2 * width, hidden)
    bias = params.floats("gate_up_proj_bias", count, 2 * width)
    gates, ups = ([both.reordered(rows) for both in fused] for rows in np.arange(2 * width).reshape(-1, 2).T)
    downs = _matrices(params, "down_proj", count, hidden, width)
    return ExpertTensors(gates, ups, downs), [bias[:, ::2], bias[:, 1::2], down_bias]


def _matrices(params: Parameters, name: str, count: int, outputs: int, inputs: int) -> list[StoredTensor]:
    if name in params:
        return [transposed(matrix) for matrix in params.take(name, count, inputs, outputs).split(count)]
    codes = params.take(f"{name}_blocks", count, outputs, inputs // 32, 16)
    scales = params.take(f"{name}_scales", count, outputs, inputs // 32)
    if inputs % 32 or (codes.format, scales.format) != ("U8", "U8"):
        raise CheckpointError(f"{params.origin}: the experts' {name}_blocks and their scales are not MXFP4")
    codes = replace(codes, shape=(count, outputs, inputs // 2))
    return [mxfp4(*pair) for pair in zip(codes.split(count), scales.split(count), strict=True)]


def build_layer(config: Config, params: Parameters, index: int, specs: list[CacheSpec]) -> Layer:
    sizes, own = Sizes.of(config), config.typed(GptOssConfig)
    kind = read_layer_types(config, every_nth_is_full(sizes.layers, 2), "sliding_attention")[index]
    style = AttentionStyle(AttentionMask(own.sliding_window if kind == "sliding_attention" else 0), sinks=True)
    attention = Attention(params / "self_attn", sizes, style, specs)
    return Layer(params, sizes, attention, GptOssMlp(params / "mlp", sizes, own))


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.is_gguf:
        standard = layouts.text_model(
            checkpoint, head_dim=64, rms_norm_eps=1e-5, rope_theta=150000, max_position_embeddings=131072
        )
        standard = layouts.with_default_rope(standard, _YARN)
        return layouts.renamed(standard, {"sinks": "attention_sink_bias"})
    metadata = layouts.architecture_config(checkpoint)
    config = {
        "intermediate_size": metadata.get("expert_feed_forward_length"),
        "layer_types": layouts.sliding_layer_types(metadata, 2),
    }
    rope = {"truncate": metadata.get("rope.scaling.yarn_truncate", False)}  # The first files leave this key out.
    return layouts.from_gguf(checkpoint, config=config, rope=rope, layer_names=_GGUF_NAMES)


FAMILY = Family("gpt_oss", "gpt-oss", standardise, partial(Decoder, build_layer), GptOssConfig, quant_method="mxfp4")
