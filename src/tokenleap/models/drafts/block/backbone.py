"""A block draft's transformer. Its layers attend to the block, and to keys and values made from the target's states."""

from collections.abc import Callable
from functools import partial

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.interface import AttentionMask, Context, Ops, Tensor
from tokenleap.checkpoints.config import Config
from tokenleap.errors import CheckpointError
from tokenleap.models.layers import Attention, AttentionStyle, GatedMlp, Linear, Norm, Sizes, read_layer_types
from tokenleap.models.parameters import Parameters
from tokenleap.models.rope import Rope, Rotation, rope_config

# How many tokens of context a draft attends to. The limit keeps its cost flat, and older text hardly helps it.
MAX_CONTEXT = 2048


class Convolution:
    """DFlash2's causal convolution along the block, applied to a sublayer's input and again to its output.

    out[i] = the sum over taps t of (base[t] + projection(x[i])[t]) * in[i - t], where x is the sublayer's input.
    The projection gives one value per tap and group of channels.
    """

    def __init__(self, config: Config, params: Parameters, sizes: Sizes) -> None:
        self.taps, group = config.count("conv_kernel_size", high=64), config.count("conv_group_size")
        if sizes.hidden % group:
            config.refuse("conv_group_size", f"it must divide the hidden size, {sizes.hidden}")
        self.hidden, self.groups = sizes.hidden, sizes.hidden // group
        self.base = params.vector("base_kernel", 2, self.taps, sizes.hidden)
        self.projection = Linear(params / "kernel_projection", 2 * self.taps * self.groups, sizes.hidden)

    def around(self, ops: Ops, context: Context, sublayer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        base, changes = ops.constant(self.base), self.projection(ops, x)

        def filtered(rows: Tensor, first_tap: int) -> Tensor:
            total = None
            for tap in range(first_tap, first_tap + self.taps):
                rows = rows if total is None else ops.parent_rows(context, rows)
                fixed = ops.multiply(rows, ops.columns(base, tap * self.hidden, (tap + 1) * self.hidden))
                term = ops.add(
                    fixed, ops.multiply(rows, ops.columns(changes, tap * self.groups, (tap + 1) * self.groups))
                )
                total = term if total is None else ops.add(total, term)
            return total

        return filtered(sublayer(filtered(x, 0)), self.taps)


class _Sublayer:
    """x + post_norm(inner(pre_norm(x))), for attention or the MLP. The post-norm and the convolution are optional."""

    def __init__(self, config: Config, params: Parameters, sizes: Sizes, before: str, after: str, conv: str) -> None:
        self.pre_norm = Norm(params / before, sizes)
        self.post_norm = Norm(params / after, sizes) if f"{after}.weight" in params else None
        self.conv = Convolution(config, params / conv, sizes) if "conv_kernel_size" in config else None

    def __call__(self, ops: Ops, context: Context, inner: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        normed = self.pre_norm(ops, x)
        out = self.conv.around(ops, context, inner, normed) if self.conv else inner(normed)
        return ops.add(x, self.post_norm(ops, out) if self.post_norm else out)


class BlockLayer:
    def __init__(self, config: Config, params: Parameters, mask: AttentionMask, specs: list[CacheSpec]) -> None:
        sizes = Sizes.of(config)
        style = AttentionStyle(
            mask,
            config.number("attention_scale", sizes.head_dim**-0.5),
            config.number("attn_logit_softcapping", 0.0),
            qk_norm=True,
            value_norm=config.flag("attention_value_norm", False),
            value_scale=config.number("attention_value_scale", 1.0),
            k_eq_v=config.flag("attention_k_eq_v", False),
            sinks="self_attn.attention_sink_bias" in params,
        )
        self.attention = Attention(params / "self_attn", sizes, style, specs)
        self.mlp = GatedMlp(params / "mlp", sizes, config.count("intermediate_size"))
        # post_attention_layernorm is applied to attention's output in Gemma, but to the MLP's input in Qwen.
        norms = ["post_attention_layernorm", "pre_feedforward_layernorm"]
        after_attention, before_mlp = norms if f"{norms[1]}.weight" in params else norms[::-1]
        self.attention_sublayer = _Sublayer(config, params, sizes, "input_layernorm", after_attention, "attention_conv")
        self.mlp_sublayer = _Sublayer(config, params, sizes, before_mlp, "post_feedforward_layernorm", "mlp_conv")
        self.gain = params.vector("layer_scalar", 1) if "layer_scalar" in params else None

    def __call__(self, ops: Ops, context: Context, x: Tensor, rotation: Rotation) -> Tensor:
        x = self.attention_sublayer(ops, context, lambda normed: self.attention(ops, context, normed, rotation), x)
        x = self.mlp_sublayer(ops, context, partial(self.mlp, ops), x)
        return x if self.gain is None else ops.multiply(x, ops.constant(self.gain))


class Backbone:
    def __init__(self, config: Config, params: Parameters, max_context: int = MAX_CONTEXT) -> None:
        self.sizes = sizes = Sizes.of(config)
        self.block_size = config.count("block_size", 16, high=256)
        self.max_context = max_context
        self.feature_width = params.shape("fc.weight")[-1]
        # The target's states have channels thousands of times the usual size, so this product is not quantised.
        self.fc = params.matrix("fc.weight", sizes.hidden, self.feature_width, "exact")
        self.fc_bias = params.vector("fc.bias", sizes.hidden) if "fc.bias" in params else None
        self.context_norm = Norm(params / "hidden_norm", sizes)
        self.norm = Norm(params / "norm", sizes)
        rope = rope_config(config)
        self.rope = self.context_rope = Rope(params, rope, sizes.head_dim)
        base = rope.number("rope_theta", 10000.0)
        if config.number("backbone_rotary_base", base) != base:
            other = rope.overlaid({"rope_theta": config.get("backbone_rotary_base")})
            self.context_rope = Rope(params, other, sizes.head_dim)
        self.cache_specs: list[CacheSpec] = []
        kinds = read_layer_types(config, ["full_attention"] * sizes.layers, "sliding_attention")
        self.layers = [
            BlockLayer(
                config, params / "layers" / index, self._mask(config, kind == "sliding_attention"), self.cache_specs
            )
            for index, kind in enumerate(kinds)
        ]

    def _mask(self, config: Config, sliding: bool) -> AttentionMask:
        causal = config.flag("is_causal", sliding and not config.flag("sliding_window_non_causal", False))
        window = config.count("sliding_window", 0, low=0) if sliding else 0
        if not window or window >= self.max_context + self.block_size:
            return AttentionMask(self.max_context, True, causal)
        return AttentionMask(window, config.flag("window_from_anchor", False), causal)

    def write_kv(self, ops: Ops, context: Context, features: Tensor, positions: Tensor) -> None:
        """Adds context rows to every layer's cache. `features` is the target's states, [rows, captured * hidden]."""
        fused = self.context_norm(ops, ops.linear(features, self.fc, self.fc_bias))
        rotation = self.context_rope(ops, positions)
        for layer in self.layers:
            layer.attention.write_kv(ops, context, fused, rotation)

    def forward(self, ops: Ops, context: Context, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The block's hidden states, [rows, hidden], after the final norm and before it."""
        x, rotation = embeddings, self.rope(ops, positions)
        for layer in self.layers:
            x = layer(ops, context, x, rotation)
        return self.norm(ops, x), x

    def num_captured(self, config: Config) -> int:
        """How many of the target's states make up a row of features."""
        listed = config.counts("target_layer_ids", [], low=-1)
        count = len(listed) or config.count("num_captured_layers", max(self.feature_width // self.sizes.hidden, 1))
        if self.feature_width % count:
            raise CheckpointError(
                f"{config.origin}: fc takes {self.feature_width} inputs, which {count} captured layers cannot fill"
            )
        return count
