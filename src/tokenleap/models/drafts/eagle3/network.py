"""EAGLE-3's network: the target's fused states at t and the token at t + 1 predict t + 2."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.interface import AttentionMask, Context, Matrix, Ops, Tensor, Vector
from tokenleap.checkpoints.config import Config
from tokenleap.errors import DraftError
from tokenleap.models.decoder import Network
from tokenleap.models.drafts.mtp import rows_by_token
from tokenleap.models.layers import Attention, AttentionStyle, GatedMlp, Norm, Sizes, read_layer_types
from tokenleap.models.parameters import Parameters
from tokenleap.models.rope import Rope, rope_config


@dataclass(frozen=True)
class Eagle3Config:
    vocab_size: int  # This is the size of the target's vocabulary.
    intermediate_size: int
    num_hidden_layers: Literal[1] = 1
    captured_states: tuple[int, ...] = ()
    norm_before_fc: bool = False  # One norm covers the joined states.
    fc_norm: bool = False  # Each captured state has a norm of its own.
    norm_before_residual: bool = False
    norm_output: bool = False  # The next depth takes the state after the final norm.
    use_aux_hidden_state: Literal[True] = True
    parallel_drafting: Literal[False] = False


class Eagle3:
    """With g = `fuse`(the target's states), or the parent row's result:

    x = g + attention([norm(embedding), norm(g)]),  result = x + mlp(norm(x)),  logits = lm_head(norm(result))
    """

    def __init__(self, config: Config, params: Parameters) -> None:
        self.own = own = config.typed(Eagle3Config)
        self.sizes = sizes = Sizes.of(config)
        self.num_captured = len(own.captured_states) or 3
        self.target_hidden = params.shape("fc.weight")[-1] // self.num_captured
        self.target_layers = config.count("num_target_layers", 0, low=0)
        width = self.num_captured * self.target_hidden
        self.joined_norm = Norm(params / "input_norm", sizes, width) if own.norm_before_fc else None
        self.part_norms = [
            Norm(params / "fc_norm" / index, sizes, self.target_hidden)
            for index in range(self.num_captured * own.fc_norm)
        ]
        # The target's states have channels thousands of times the usual size, so this product is not quantised.
        self.fc = params.matrix("fc.weight", sizes.hidden, width, "exact")
        self.fc_bias = params.vector("fc.bias", sizes.hidden) if "fc.bias" in params else None

        layer = params / "layers.0"
        sliding = read_layer_types(config, ["full_attention"], "sliding_attention") != ["full_attention"]
        mask = AttentionMask(config.count("sliding_window") if sliding else 0)
        style = AttentionStyle(mask, qk_norm="self_attn.q_norm.weight" in layer, inputs=2 * sizes.hidden)
        self.cache_specs: list[CacheSpec] = []
        self.rope = Rope(params, rope_config(config), sizes.head_dim)
        self.embedding_norm = Norm(layer / "input_layernorm", sizes)
        self.state_norm = Norm(layer / "hidden_norm", sizes)
        self.attention = Attention(layer / "self_attn", sizes, style, self.cache_specs)
        self.mlp_norm = Norm(layer / "post_attention_layernorm", sizes)
        self.mlp = GatedMlp(layer / "mlp", sizes, own.intermediate_size)
        self.norm = Norm(params / "norm", sizes)

        self.embedding: Matrix | None = None
        if "embed_tokens.weight" in params:
            self.embedding = params.matrix("embed_tokens.weight", own.vocab_size, sizes.hidden, "vocabulary")
            params.usage[self.embedding] = 0
        self.head: Matrix | None = None
        # With a reduced vocabulary, each target token has its row in the head, or -1.
        self.head_rows: Vector | None = None
        mapping = next((name for name in ("d2t", "draft_token_ids") if name in params), None)
        if mapping or "lm_head.weight" in params:
            rows = params.shape("lm_head.weight")[0] if mapping else own.vocab_size
            self.head = params.matrix("lm_head.weight", rows, sizes.hidden, "vocabulary")
        if mapping:
            ids = params.take(mapping, rows).read_ints() + np.arange(rows) * (mapping == "d2t")
            self.head_rows = params.weights.vector(rows_by_token(ids, own.vocab_size, f"{params.origin}: d2t"))
        params.skip("t2d", "verifier_*", "*.rotary_emb.inv_freq", "input_norm.weight")

    def captured_states(self, target: Network) -> list[int]:
        """Raises DraftError if the draft does not fit the target."""
        hidden, layers = target.sizes.hidden, target.sizes.layers
        ours, theirs = (self.target_hidden, self.own.vocab_size), (hidden, target.vocab_size)
        if ours != theirs:
            raise DraftError(f"it expects the hidden size and vocabulary {ours}, not {theirs}")
        if self.sizes.hidden != hidden and not (self.embedding and self.head):
            raise DraftError(f"it is {self.sizes.hidden} wide, so it cannot use the target's embedding and head")
        if self.target_layers not in (0, layers):
            raise DraftError(f"it was made for {self.target_layers} layers, not {layers}")
        states = list(self.own.captured_states) or [2, layers // 2, layers - 3]
        if not all(0 <= state <= layers for state in states):
            raise DraftError(f"it reads the states that enter layers {states} of {layers}")
        return states

    def fuse(self, ops: Ops, features: Tensor) -> Tensor:
        """The captured states side by side, [rows, captured * target hidden] -> [rows, hidden]."""
        features = self.joined_norm(ops, features) if self.joined_norm else features
        if self.part_norms:
            size = self.target_hidden
            parts = [ops.columns(features, i * size, (i + 1) * size) for i in range(self.num_captured)]
            features = ops.concat([norm(ops, part) for norm, part in zip(self.part_norms, parts, strict=True)])
        return ops.linear(features, self.fc, self.fc_bias)

    def embed(self, ops: Ops, tokens: Tensor, target: Network) -> Tensor:
        return ops.embed(self.embedding or target.embedding, tokens)

    def __call__(self, ops: Ops, context: Context, embeddings: Tensor, states: Tensor, positions: Tensor) -> Tensor:
        """[rows, hidden]. The result gives the logits, and replaces `states` at the next depth."""
        normed = self.state_norm(ops, states)
        both = ops.concat([self.embedding_norm(ops, embeddings), normed])
        attended = self.attention(ops, context, both, self.rope(ops, positions))
        x = ops.add(normed if self.own.norm_before_residual else states, attended)
        x = ops.add(x, self.mlp(ops, self.mlp_norm(ops, x)))
        return self.norm(ops, x) if self.own.norm_output else x

    def write_kv(self, ops: Ops, context: Context, embeddings: Tensor, states: Tensor, positions: Tensor) -> None:
        """Caches the keys and values of rows whose output is not needed."""
        both = ops.concat([self.embedding_norm(ops, embeddings), self.state_norm(ops, states)])
        self.attention.write_kv(ops, context, both, self.rope(ops, positions))

    def logits(self, ops: Ops, result: Tensor, target: Network) -> Tensor:
        """[rows, the target's vocabulary]"""
        logits = ops.linear(result if self.own.norm_output else self.norm(ops, result), self.head or target.head)
        return logits if self.head_rows is None else ops.pick_columns(logits, self.head_rows)
