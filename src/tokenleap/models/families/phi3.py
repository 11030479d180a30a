"""Phi-3 and Phi-4: Llama with fused matrices, and in the long-context models LongRoPE's two sets of frequencies."""

from copy import copy
from dataclasses import dataclass, replace

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.interface import AttentionMask
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config, Whole
from tokenleap.models import layouts
from tokenleap.models.decoder import Decoder
from tokenleap.models.families.family import Family
from tokenleap.models.layers import FULL, Attention, AttentionStyle, GatedMlp, Layer, Sizes
from tokenleap.models.parameters import Parameters
from tokenleap.models.rope import Rope, rope_config

_GAIN = "rope.scaling.attn_factor"


@dataclass(frozen=True)
class Phi3Config:
    intermediate_size: int
    max_position_embeddings: int = 4096
    sliding_window: Whole = 0


def build_layer(config: Config, params: Parameters, index: int, specs: list[CacheSpec]) -> Layer:
    sizes, own = Sizes.of(config), config.typed(Phi3Config)
    window = own.sliding_window if own.sliding_window < own.max_position_embeddings else 0
    attention = Attention(params / "self_attn", sizes, AttentionStyle(AttentionMask(window)), specs)
    return Layer(params, sizes, attention, GatedMlp(params / "mlp", sizes, own.intermediate_size))


class Phi3(Decoder):
    """transformers changes frequencies when a text outgrows the original context, and reads it all again.

    Here the engine's context decides, as in llama.cpp and vLLM, so that cached keys stay valid.
    """

    def __init__(self, config: Config, params: Parameters) -> None:
        super().__init__(build_layer, config, params)
        rope = rope_config(config)
        if "short_factor" in rope:
            self.short_variant = short = copy(self)
            factors = rope.overlaid({"long_factor": rope.get("short_factor")})
            short.ropes = {FULL: Rope(params, factors, self.sizes.head_dim)}
            short.max_context = min(rope.count("original_max_position_embeddings"), self.max_context)


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.is_gguf:
        tensors = dict(checkpoint.tensors)
        stored = {kind: tensors.pop(f"rope_factors_{kind}.weight", None) for kind in ("long", "short")}
        factors = {f"{kind}_factor": each.read_floats().ravel().tolist() for kind, each in stored.items() if each}
        gain = layouts.architecture_config(checkpoint).get(_GAIN)
        rope = factors and factors | {"rope_type": "longrope", "attention_factor": gain}
        standard = layouts.from_gguf(
            replace(checkpoint, tensors=tensors), rope=rope, layer_names={"ffn_up": "mlp.gate_up_proj"}
        )
    else:
        contexts = dict.fromkeys(["max_position_embeddings", "original_max_position_embeddings"], 4096)
        standard = layouts.text_model(checkpoint, rms_norm_eps=1e-5, **contexts)
        rope = rope_config(standard.config).values
        if "long_factor" in rope:  # The first releases call it su or yarn.
            rope = rope | {"rope_type": "longrope"}
        config = standard.config.overlaid({"rope_parameters": rope, "rope_scaling": {}})
        standard = layouts.split_qkv(replace(standard, config=config))
    return replace(
        standard, tensors=layouts.split_fused(standard.tensors, "gate_up_proj", {"gate_proj": 1, "up_proj": 1})
    )


FAMILY = Family("phi3", "phi3", standardise, Phi3, Phi3Config, gguf_keys=(_GAIN,))
