"""Llama, and the families that differ from it only in their config: Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.interface import AttentionMask
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.experts import RoutedMlp
from tokenleap.models.layers import Attention, AttentionStyle, FeedForward, GatedMlp, Layer, Sizes, read_layer_types
from tokenleap.models.parameters import Parameters


def build_layer(config: Config, params: Parameters, index: int, specs: list[CacheSpec]) -> Layer:
    sizes = Sizes.of(config)
    style = AttentionStyle(AttentionMask(_window(config, index)), qk_norm=config.text("model_type").startswith("qwen3"))
    attention = Attention(params / "self_attn", sizes, style, specs)
    sparse_step = config.count("decoder_sparse_step", 1)
    sparse = (index + 1) % sparse_step == 0 and index not in config.counts("mlp_only_layers", [])
    mlp: FeedForward
    if config.get("num_experts") and sparse:
        mlp = RoutedMlp(params / "mlp", sizes, config)
    else:
        mlp = GatedMlp(params / "mlp", sizes, config.count("intermediate_size"))
    return Layer(params, sizes, attention, mlp)


def _window(config: Config, index: int) -> int:
    """The layer's sliding window, or 0 for full attention."""
    family, layers = config.text("model_type"), config.count("num_hidden_layers")
    if index == layers:  # an MTP head's layer
        return 0
    window = config.count("sliding_window", 0, low=0) if config.flag("use_sliding_window", family == "mistral") else 0
    first = config.count("max_window_layers", 28, low=0) if family in ("qwen2", "qwen3") else 0
    default = ["sliding_attention" if window and i >= first else "full_attention" for i in range(layers)]
    return window if read_layer_types(config, default, "sliding_attention")[index] == "sliding_attention" else 0


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.is_gguf:
        return layouts.text_model(checkpoint)
    family = {"qwen3moe": "qwen3_moe"}.get(checkpoint.architecture, checkpoint.architecture)
    sliding = bool(layouts.architecture_config(checkpoint).get("attention.sliding_window"))
    config = {"model_type": family, "norm_topk_prob": True, "use_sliding_window": sliding}
    checkpoint = layouts.from_gguf(checkpoint, config=config)
    if family != "llama":
        return checkpoint
    # llama.cpp's converter interleaves the rotary pairs of Llama, but not those of Qwen.
    head_dim = Sizes.of(checkpoint.config).head_dim
    return replace(checkpoint, tensors=layouts.deinterleave_rope(checkpoint.tensors, head_dim, head_dim))
