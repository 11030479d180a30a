"""Gemma 3: five of every six layers slide, with a rotary embedding of their own, and each part has two norms."""

from dataclasses import dataclass, replace
from typing import Literal

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.interface import AttentionMask, Context, Ops, Tensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.decoder import Network
from tokenleap.models.families.family import Family
from tokenleap.models.families.gemma4 import FULL, GGUF_LAYER_NAMES, SLIDING
from tokenleap.models.layers import (
    Attention,
    AttentionStyle,
    GatedMlp,
    Norm,
    Sizes,
    every_nth_is_full,
    read_layer_types,
)
from tokenleap.models.parameters import Parameters
from tokenleap.models.rope import Rope, Rotation, rope_config

# The multimodal models' configs list only what differs from these.
_DEFAULTS = {
    **{"vocab_size": 262208, "hidden_size": 2304, "num_hidden_layers": 26, "max_position_embeddings": 131072},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rope_theta": 1e6},
    **{"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "centred_norms": True},
}
_LAYERS_OF_27B = 62


@dataclass(frozen=True)
class Gemma3Config:
    intermediate_size: int = 9216
    query_pre_attn_scalar: float = 256.0
    sliding_window: int = 4096
    sliding_window_pattern: int = 6
    rope_local_base_freq: float = 10000.0
    use_bidirectional_attention: Literal[False] = False


class Gemma3Layer:
    """x += norm(attention(norm(x))), then x += norm(mlp(norm(x))): [rows, hidden] -> [rows, hidden]."""

    def __init__(self, params: Parameters, sizes: Sizes, own: Gemma3Config, kind: str, specs: list[CacheSpec]) -> None:
        self.kind = kind
        mask = AttentionMask(own.sliding_window if kind == SLIDING else 0)
        style = AttentionStyle(mask, scale=own.query_pre_attn_scalar**-0.5, qk_norm=True)
        self.attention = Attention(params / "self_attn", sizes, style, specs)
        self.mlp = GatedMlp(params / "mlp", sizes, own.intermediate_size)
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self.norms = [Norm(params / f"{name}_layernorm", sizes) for name in names]

    def __call__(self, ops: Ops, context: Context, x: Tensor, rotation: Rotation) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self.norms
        x = ops.add(x, after_attention(ops, self.attention(ops, context, before_attention(ops, x), rotation)))
        return ops.add(x, after_mlp(ops, self.mlp(ops, before_mlp(ops, x))))


class Gemma3(Network):
    def __init__(self, config: Config, params: Parameters) -> None:
        super().__init__(config, params)
        sizes, own = self.sizes, config.typed(Gemma3Config)
        ropes = config.section("rope_parameters")
        if FULL not in ropes:  # the older form, in which a scaling applies to the global layers alone
            by_kind = {FULL: rope_config(config).values, SLIDING: {"rope_theta": own.rope_local_base_freq}}
            ropes = Config(by_kind, config.origin)
        self.ropes = {kind: Rope(params, ropes.section(kind), sizes.head_dim) for kind in (SLIDING, FULL)}
        kinds = read_layer_types(config, every_nth_is_full(sizes.layers, own.sliding_window_pattern), SLIDING)
        self.layers = [
            Gemma3Layer(params / "model.layers" / index, sizes, own, kind, self.cache_specs)
            for index, kind in enumerate(kinds)
        ]

    def forward(self, ops: Ops, context: Context, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        rotations = {kind: rope(ops, positions) for kind, rope in self.ropes.items()}
        states = [ops.multiply(ops.embed(self.embedding, tokens), self.sizes.hidden**0.5)]
        for layer in self.layers:
            states.append(layer(ops, context, states[-1], rotations[layer.kind]))
        return states


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.is_gguf:
        return layouts.text_model(checkpoint, **_DEFAULTS)
    metadata = layouts.architecture_config(checkpoint)
    config = {
        "hidden_activation": "gelu_pytorch_tanh",
        "rope_local_base_freq": metadata.get("rope.freq_base_swa"),
        "layer_types": layouts.sliding_layer_types(metadata, 6),
    }
    standard = layouts.from_gguf(checkpoint, config=config, layer_names=GGUF_LAYER_NAMES)
    # GGUF has no key for the scale of the scores. It comes from the head's size in every model but the largest.
    sizes = Sizes.of(standard.config)
    scalar = sizes.hidden / sizes.heads if sizes.layers == _LAYERS_OF_27B else sizes.head_dim
    return replace(standard, config=standard.config.overlaid({"query_pre_attn_scalar": scalar}))


FAMILY = Family("gemma3 gemma3_text", "gemma3", standardise, Gemma3, Gemma3Config)
