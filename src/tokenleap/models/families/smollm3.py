"""SmolLM3: Llama, except that some layers (every fourth) apply no rotary embedding (NoPE)."""

from dataclasses import dataclass
from functools import partial

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.interface import AttentionMask
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config, Whole
from tokenleap.models import layouts
from tokenleap.models.decoder import Decoder
from tokenleap.models.families.family import Family
from tokenleap.models.families.llama import with_neox_rope
from tokenleap.models.layers import Attention, AttentionStyle, GatedMlp, Layer, Sizes, read_layer_types
from tokenleap.models.parameters import Parameters

_ROPE_PATTERN = "attention.rope_pattern"  # This is GGUF's name for `no_rope_layers`. Older files lack it.


@dataclass(frozen=True)
class SmolLm3Config:
    intermediate_size: int
    no_rope_layer_interval: int = 4
    use_sliding_window: bool = False
    sliding_window: Whole = 0


def build_layer(config: Config, params: Parameters, index: int, specs: list[CacheSpec]) -> Layer:
    sizes, own = Sizes.of(config), config.typed(SmolLm3Config)
    # The index past the last layer is an MTP head's.
    style = AttentionStyle() if index == sizes.layers else _style(config, own, index)
    attention = Attention(params / "self_attn", sizes, style, specs)
    return Layer(params, sizes, attention, GatedMlp(params / "mlp", sizes, own.intermediate_size))


def _style(config: Config, own: SmolLm3Config, index: int) -> AttentionStyle:
    num_layers = config.count("num_hidden_layers")
    # Despite the key's name, 1 marks a layer that has the rotary embedding.
    has_rope = config.get("no_rope_layers", [(i + 1) % own.no_rope_layer_interval != 0 for i in range(num_layers)])
    if not isinstance(has_rope, list) or len(has_rope) < num_layers or any(flag not in (0, 1) for flag in has_rope):
        config.refuse("no_rope_layers", f"expected 0 or 1 for each of the {num_layers} layers")
    window = own.sliding_window * own.use_sliding_window
    default = ["sliding_attention" if window and not flag else "full_attention" for flag in has_rope[:num_layers]]
    sliding = read_layer_types(config, default, "sliding_attention")[index] == "sliding_attention"
    return AttentionStyle(AttentionMask(window if sliding else 0), rope=bool(has_rope[index]))


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.is_gguf:
        return layouts.text_model(checkpoint, tie_word_embeddings=True, rope_theta=2e6, max_position_embeddings=32768)
    has_rope = layouts.architecture_config(checkpoint).get(_ROPE_PATTERN)
    return with_neox_rope(layouts.from_gguf(checkpoint, config={"model_type": "smollm3", "no_rope_layers": has_rope}))


FAMILY = Family(
    "smollm3", "smollm3", standardise, partial(Decoder, build_layer), SmolLm3Config, build_layer, (_ROPE_PATTERN,)
)
