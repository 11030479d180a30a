"""Gemma 3: five of every six layers slide, with a rotary embedding of their own, and each part has two norms."""

from dataclasses import dataclass, replace
from typing import Literal

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.interface import AttentionMask
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.decoder import Network
from tokenleap.models.families.family import Family
from tokenleap.models.families.gemma4 import GGUF_LAYER_NAMES
from tokenleap.models.layers import (
    FULL,
    SLIDING,
    Attention,
    AttentionStyle,
    FourNormLayer,
    GatedMlp,
    Sizes,
    every_nth_is_full,
    read_layer_types,
)
from tokenleap.models.parameters import Parameters
from tokenleap.models.rope import Rope, rope_config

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


def _build_layer(
    params: Parameters, sizes: Sizes, own: Gemma3Config, kind: str, specs: list[CacheSpec]
) -> FourNormLayer:
    mask = AttentionMask(own.sliding_window if kind == SLIDING else 0)
    style = AttentionStyle(mask, scale=own.query_pre_attn_scalar**-0.5, qk_norm=True)
    attention = Attention(params / "self_attn", sizes, style, specs)
    return FourNormLayer(params, sizes, kind, attention, GatedMlp(params / "mlp", sizes, own.intermediate_size))


class Gemma3(Network):
    def __init__(self, config: Config, params: Parameters) -> None:
        super().__init__(config, params)
        sizes, own = self.sizes, config.typed(Gemma3Config)
        self.embedding_scale = sizes.hidden**0.5
        ropes = config.section("rope_parameters")
        # In the older form, and in a `rope_scaling`, the keys are those of the global layers alone.
        own_keys = {"rope_parameters": ropes.section(FULL).values} if FULL in ropes else {}
        by_kind = {
            SLIDING: ropes.section(SLIDING).with_defaults({"rope_theta": own.rope_local_base_freq}),
            FULL: rope_config(config.overlaid(own_keys)),
        }
        self.ropes = {kind: Rope(params, rope, sizes.head_dim) for kind, rope in by_kind.items()}
        kinds = read_layer_types(config, every_nth_is_full(sizes.layers, own.sliding_window_pattern), SLIDING)
        self.layers = [
            _build_layer(params / "model.layers" / index, sizes, own, kind, self.cache_specs)
            for index, kind in enumerate(kinds)
        ]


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
