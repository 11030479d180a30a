"""Dense Granite: Llama, with multipliers on the embeddings, the attention scores, the residuals and the logits."""

from dataclasses import dataclass, replace
from typing import Literal

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.decoder import Decoder
from tokenleap.models.families.family import Family
from tokenleap.models.families.llama import with_neox_rope
from tokenleap.models.layers import Attention, AttentionStyle, GatedMlp, Layer, Sizes
from tokenleap.models.parameters import Parameters

_GGUF_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


@dataclass(frozen=True)
class GraniteConfig:
    intermediate_size: int
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    # Granite 4.0's dense models have the config of its hybrids.
    position_embedding_type: Literal["rope", "nope"] = "rope"
    num_experts: Literal[0] = 0
    layer_types: tuple[str, ...] = ()

    def check(self, config: Config) -> None:
        if not set(self.layer_types) <= {"attention", "full_attention"}:
            config.refuse("layer_types", "Mamba layers are not supported; use a Granite model without -h- in its name")


def build_layer(config: Config, params: Parameters, index: int, specs: list[CacheSpec]) -> Layer:
    sizes, own = Sizes.of(config), config.typed(GraniteConfig)
    style = AttentionStyle(scale=own.attention_multiplier, rope=own.position_embedding_type == "rope")
    attention = Attention(params / "self_attn", sizes, style, specs)
    return Layer(
        params, sizes, attention, GatedMlp(params / "mlp", sizes, own.intermediate_size), own.residual_multiplier
    )


class Granite(Decoder):
    def __init__(self, config: Config, params: Parameters) -> None:
        super().__init__(build_layer, config, params)
        own = config.typed(GraniteConfig)
        self.embedding_scale, self.logit_scale = own.embedding_multiplier, 1 / own.logits_scaling


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.is_gguf:
        metadata = layouts.architecture_config(checkpoint)
        config = {name: metadata.get(key) for key, name in _GGUF_KEYS.items()}
        config["position_embedding_type"] = "rope" if metadata.flag("rope.scaling.finetuned", True) else "nope"
        standard = layouts.from_gguf(checkpoint, config=config)
        scale = {"attention_multiplier": Sizes.of(standard.config).head_dim ** -0.5}
        return with_neox_rope(replace(standard, config=standard.config.with_defaults(scale)))
    if checkpoint.architecture == "granite":
        return layouts.text_model(checkpoint)
    standard = layouts.text_model(checkpoint, position_embedding_type="nope", layer_types=["mamba"])
    standard = layouts.renamed(standard, {"shared_mlp": "mlp", "output_linear": "down_proj"})
    return replace(
        standard,
        config=standard.config.overlaid({"intermediate_size": standard.config.get("shared_intermediate_size")}),
        tensors=layouts.split_fused(standard.tensors, "input_linear", {"gate_proj": 1, "up_proj": 1}),
    )


FAMILY = Family("granite granitemoehybrid", "granite", standardise, Granite, GraniteConfig, gguf_keys=tuple(_GGUF_KEYS))
