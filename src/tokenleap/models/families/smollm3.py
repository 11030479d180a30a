"""SmolLM3: Llama, except that some layers (every fourth) apply no rotary embedding (NoPE)."""

from dataclasses import replace

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.interface import AttentionMask
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.layers import Attention, AttentionStyle, GatedMlp, Layer, Sizes, read_layer_types
from tokenleap.models.parameters import Parameters

ROPE_PATTERN = "attention.rope_pattern"  # GGUF's name for `no_rope_layers`; older files lack it


def build_layer(config: Config, params: Parameters, index: int, specs: list[CacheSpec]) -> Layer:
    sizes = Sizes.of(config)
    style = AttentionStyle() if index == sizes.layers else _attention_style(config, index)  # past the last: an MTP head
    attention = Attention(params / "self_attn", sizes, style, specs)
    return Layer(params, sizes, attention, GatedMlp(params / "mlp", sizes, config.count("intermediate_size")))


def _attention_style(config: Config, index: int) -> AttentionStyle:
    num_layers, interval = config.count("num_hidden_layers"), config.count("no_rope_layer_interval", 4)
    # Despite the key's name, 1 marks a layer that has the rotary embedding.
    has_rope = config.get("no_rope_layers", [(i + 1) % interval != 0 for i in range(num_layers)])
    if not isinstance(has_rope, list) or len(has_rope) < num_layers or any(flag not in (0, 1) for flag in has_rope):
        config.refuse("no_rope_layers", f"expected 0 or 1 for each of the {num_layers} layers")
    window = config.count("sliding_window", 0, low=0) if config.flag("use_sliding_window", False) else 0
    default = ["sliding_attention" if window and not flag else "full_attention" for flag in has_rope[:num_layers]]
    sliding = read_layer_types(config, default, "sliding_attention")[index] == "sliding_attention"
    return AttentionStyle(AttentionMask(window if sliding else 0), rope=bool(has_rope[index]))


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.is_gguf:
        return layouts.text_model(checkpoint, tie_word_embeddings=True, rope_theta=2e6)
    has_rope = layouts.architecture_config(checkpoint).get(ROPE_PATTERN)
    checkpoint = layouts.from_gguf(checkpoint, config={"model_type": "smollm3", "no_rope_layers": has_rope})
    head_dim = Sizes.of(checkpoint.config).head_dim
    return replace(checkpoint, tensors=layouts.deinterleave_rope(checkpoint.tensors, head_dim, head_dim))
