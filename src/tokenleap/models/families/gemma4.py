"""Gemma 4: sliding and global layers, a tail that shares earlier keys, per-layer embeddings, and optional experts."""

from itertools import cycle
from typing import Any

import numpy as np

from tokenleap.backends.cache import CacheSpec
from tokenleap.backends.interface import AttentionMask, Context, Ops, Tensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.decoder import Network
from tokenleap.models.experts import load_experts
from tokenleap.models.layers import Attention, AttentionStyle, GatedMlp, Linear, Norm, Sizes, read_layer_types
from tokenleap.models.parameters import Parameters
from tokenleap.models.rope import Rope

SLIDING, FULL = "sliding_attention", "full_attention"
DEFAULTS = {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "head_dim": 256}
GGUF_LAYER_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
}
_GGUF_NAMES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
ROPES = {SLIDING: {}, FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}


def layer_types_of(config: Config) -> list[str]:
    usual = [SLIDING if (i + 1) % 6 else FULL for i in range(config.count("num_hidden_layers", high=4096))]
    return [*read_layer_types(config, usual, SLIDING)[:-1], FULL]


def sizes_of(config: Config, kind: str) -> Sizes:
    """Global layers have wider heads, and perhaps fewer of them for keys."""
    if kind == SLIDING:
        return Sizes.of(config)
    changes: dict[str, Any] = {"head_dim": config.get("global_head_dim", 512)}
    if config.flag("attention_k_eq_v", False):
        changes["num_key_value_heads"] = config.get("num_global_key_value_heads")
    if "per_layer_config" in config:
        listed = config.section("per_layer_config")
        overrides = [listed.section(key).values for key in listed.values]
        changes = overrides[0] if overrides else {}
        if any(other != changes for other in overrides) or not changes.keys() <= {"head_dim", "num_key_value_heads"}:
            config.refuse("per_layer_config", "only the global layers' heads may differ")
    return Sizes.of(config.overlaid(changes))


def rope_of(config: Config, params: Parameters, kind: str) -> Rope:
    ropes = config.with_defaults({"rope_parameters": ROPES}).section("rope_parameters")
    # GGUF's table of divisors is for the global layers alone.
    return Rope(params if kind == FULL else params / "sliding", ropes.section(kind), sizes_of(config, kind).head_dim)


class GemmaExperts:
    """Beside the dense MLP, each with norms of its own."""

    def __init__(self, params: Parameters, sizes: Sizes, config: Config) -> None:
        total = config.count("num_experts", high=4096)
        self.router_gain = params.weights.vector(
            params.floats("router.scale", sizes.hidden) * np.float32(sizes.hidden**-0.5)
        )
        self.router = params.matrix("router.proj.weight", total, sizes.hidden, "exact")
        width = config.count("moe_intermediate_size", config.get("expert_intermediate_size"))
        count = config.count("top_k_experts", high=total)
        self.experts = load_experts(
            params / "experts", sizes, width, count, True, params.floats("router.per_expert_scale", total)
        )
        self.before = Norm(params / "pre_feedforward_layernorm_2", sizes)
        self.after = Norm(params / "post_feedforward_layernorm_2", sizes)
        self.after_dense = Norm(params / "post_feedforward_layernorm_1", sizes)

    def __call__(self, ops: Ops, x: Tensor, dense: Tensor) -> Tensor:
        shares = ops.activate(ops.linear(ops.norm(x, self.router_gain, self.before.epsilon), self.router), "softmax")
        return ops.add(
            self.after_dense(ops, dense),
            self.after(ops, ops.experts(self.before(ops, x), self.experts, shares, shares)),
        )


class GemmaLayer:
    """With `shared_kv_layer`, it attends to that cache layer and has no keys of its own."""

    def __init__(
        self,
        config: Config,
        params: Parameters,
        kind: str,
        mask: AttentionMask,
        specs: list[CacheSpec],
        shared_kv_layer: int | None = None,
    ) -> None:
        sizes = sizes_of(config, kind)
        self.kind, self.activation = kind, sizes.activation
        alike = kind == FULL and config.flag("attention_k_eq_v", False)
        style = AttentionStyle(mask, scale=1.0, qk_norm=True, value_norm=True, k_eq_v=alike)
        self.attention = Attention(params / "self_attn", sizes, style, specs, shared_kv_layer)
        doubled = shared_kv_layer is not None and config.flag("use_double_wide_mlp", False)
        self.mlp = GatedMlp(params / "mlp", sizes, config.count("intermediate_size") * (1 + doubled))
        self.experts = GemmaExperts(params, sizes, config) if config.flag("enable_moe_block", False) else None
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self.norms = [Norm(params / f"{name}_layernorm", sizes) for name in names]
        self.gain = float(params.floats("layer_scalar", 1)[0]) if "layer_scalar" in params else 1.0
        if width := config.count("hidden_size_per_layer_input", 0, low=0):
            self.own_gate = Linear(params / "per_layer_input_gate", width, sizes.hidden)
            self.own_projection = Linear(params / "per_layer_projection", sizes.hidden, width)
            self.own_norm = Norm(params / "post_per_layer_input_norm", sizes)
        if shared_kv_layer is not None:
            params.skip("self_attn.[kv]_*")

    def __call__(
        self, ops: Ops, context: Context, x: Tensor, cos_sin: Tensor, own_input: Tensor | None = None
    ) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self.norms
        x = ops.add(x, after_attention(ops, self.attention(ops, context, before_attention(ops, x), cos_sin)))
        fed = self.mlp(ops, before_mlp(ops, x))
        x = ops.add(x, after_mlp(ops, self.experts(ops, x, fed) if self.experts else fed))
        if own_input is not None:
            gated = ops.activate(self.own_gate(ops, x), self.activation, own_input)
            x = ops.add(x, self.own_norm(ops, self.own_projection(ops, gated)))
        return ops.multiply(x, self.gain)


class Gemma4(Network):
    def __init__(self, config: Config, params: Parameters) -> None:
        super().__init__(config, params)
        if config.get("use_bidirectional_attention") == "all":
            config.refuse("use_bidirectional_attention", "such a model does not generate text")
        sizes, kinds = self.sizes, layer_types_of(config)
        self.window = config.count("sliding_window")
        self.rotaries = {kind: rope_of(config, params, kind) for kind in dict.fromkeys(kinds)}
        first_shared = sizes.layers - config.count("num_kv_shared_layers", 0, low=0, high=sizes.layers)
        if set(kinds[:first_shared]) != set(kinds):
            config.refuse("num_kv_shared_layers", "a shared layer has no earlier layer of its kind")
        self.last_kv_layer: dict[str, int] = {}  # the last cache layer of each kind
        self.layers = []
        for index, kind in enumerate(kinds):
            shared_kv_layer = self.last_kv_layer[kind] if index >= first_shared else None
            mask = AttentionMask(self.window if kind == SLIDING else 0)
            self.layers.append(
                GemmaLayer(config, params / "model.layers" / index, kind, mask, self.cache_specs, shared_kv_layer)
            )
            self.last_kv_layer[kind] = self.layers[-1].attention.cache_layer

        self.own_width = config.count("hidden_size_per_layer_input", 0, low=0)
        if self.own_width:
            joined = sizes.layers * self.own_width
            self.own_embedding = params.matrix(
                "model.embed_tokens_per_layer.weight", self.vocab_size, joined, "vocabulary"
            )
            params.usage[self.own_embedding] = 0
            self.own_projection = Linear(params / "model.per_layer_model_projection", joined, sizes.hidden)
            self.own_norm = Norm(params / "model.per_layer_projection_norm", sizes, self.own_width)

        # A multimodal checkpoint names the tokens that must not come up in text.
        penalties = np.zeros(self.vocab_size, np.float32)
        penalties[config.counts("suppress_tokens", [], high=self.vocab_size - 1)] = -np.inf
        self.penalties = params.weights.vector(penalties) if penalties.any() else None

    def logits(self, ops: Ops, normed: Tensor, mask: Tensor | None = None) -> Tensor:
        logits = super().logits(ops, normed, mask)
        return logits if self.penalties is None else ops.add(logits, ops.constant(self.penalties))

    def forward(self, ops: Ops, context: Context, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        cos_sin = {kind: rope(ops, positions) for kind, rope in self.rotaries.items()}
        raw, width = ops.embed(self.embedding, tokens), self.own_width
        states = [ops.multiply(raw, self.sizes.hidden**0.5)]
        if width:
            looked_up = ops.multiply(ops.embed(self.own_embedding, tokens), width**0.5)
            own = ops.multiply(ops.add(self.own_norm(ops, self.own_projection(ops, raw)), looked_up), 0.5**0.5)
        for index, layer in enumerate(self.layers):
            own_input = ops.columns(own, index * width, (index + 1) * width) if width else None
            states.append(layer(ops, context, states[-1], cos_sin[layer.kind], own_input))
        return states


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.is_gguf:
        unified = "unified" in checkpoint.architecture
        return layouts.text_model(
            checkpoint,
            **DEFAULTS,
            hidden_size_per_layer_input=0 if unified else 256,
            sliding_window=1024 if unified else 512,
            suppress_tokens=checkpoint.published_sampling().get("suppress_tokens"),
        )
    own = layouts.architecture_config(checkpoint)
    kinds = layouts.layer_types_from_flags(own, "attention.sliding_window_pattern", SLIDING) or [FULL]
    kv_heads = dict(zip(kinds, cycle(own.counts("attention.head_count_kv", low=1)), strict=False))
    widths = own.counts("feed_forward_length", low=1) or [0]
    first_full = f"blk.{[*kinds, FULL].index(FULL)}"
    config = {
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": kinds,
        "head_dim": own.get("attention.key_length_swa"),
        "num_key_value_heads": kv_heads.get(SLIDING, kv_heads.get(FULL)),
        "per_layer_config": {
            "0": {"head_dim": own.get("attention.key_length"), "num_key_value_heads": kv_heads.get(FULL)}
        },
        "attention_k_eq_v": not any(f"{first_full}.attn_{name}.weight" in checkpoint.tensors for name in ("v", "qkv")),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": own.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input"),
        "suppress_tokens": checkpoint.config.get("tokenizer.ggml.suppress_tokens"),
        "enable_moe_block": bool(own.get("expert_count")),
        "top_k_experts": own.get("expert_used_count"),
        "rope_parameters": {
            FULL: {"rope_theta": own.get("rope.freq_base")},
            SLIDING: {"rope_theta": own.get("rope.freq_base_swa")},
        },
    }
    return layouts.from_gguf(checkpoint, config=config, names=_GGUF_NAMES, layer_names=GGUF_LAYER_NAMES)
