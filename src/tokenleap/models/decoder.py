"""The decoder stack: embedding, layers, final norm and LM head. Most families differ only in how they build a layer."""

from collections.abc import Callable
from typing import TypeAlias

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.interface import Context, Ops, Tensor
from tokenleap.checkpoints.config import Config
from tokenleap.models.layers import Layer, Norm, Sizes, scaled, soft_cap
from tokenleap.models.parameters import Parameters
from tokenleap.models.rope import Rope, rope_config

# build_layer(config, the layer's weights, its index, cache specs). It appends the layer's own specs to that list.
LayerBuilder: TypeAlias = Callable[[Config, Parameters, int, list[CacheSpec]], Layer]


class Network:
    """The base of every target: the embedding, the final norm and the LM head. A subclass adds the layers."""

    embedding_scale = logit_scale = 1.0
    short_variant: "Network | None" = None  # what to run instead when the context fits its smaller `max_context`

    def __init__(self, config: Config, params: Parameters) -> None:
        self.sizes = sizes = Sizes.of(config)
        self.vocab_size = config.count("vocab_size")
        self.max_context = config.count("max_position_embeddings", 2048)
        if "dual_chunk_attention_config" in config:  # equal to ordinary attention within its first chunk
            chunks = config.section("dual_chunk_attention_config")
            self.max_context = max(chunks.count("chunk_size") - chunks.count("local_size", low=0), 2)
        self.cache_specs: list[CacheSpec] = []
        self.embedding = self.head = params.matrix(
            "model.embed_tokens.weight", self.vocab_size, sizes.hidden, "vocabulary"
        )
        if not config.flag("tie_word_embeddings", False):
            self.head = params.matrix("lm_head.weight", self.vocab_size, sizes.hidden, "vocabulary")
            params.usage[self.embedding] = 0  # a pass looks up only its own tokens
        self.norm = Norm(params / "model.norm", sizes)
        self._logit_cap = config.number("final_logit_softcapping", 0.0)
        params.skip("lm_head.weight", "*.rotary_emb.inv_freq", "mtp.*")

    def forward(self, ops: Ops, context: Context, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        """Returns layers + 1 hidden states, each [rows, hidden]: the first layer's input, then each layer's output.

        `tokens` and `positions` are [rows]. The final norm is not applied. The rows are written to the cache.
        """
        raise NotImplementedError

    def logits(self, ops: Ops, normed: Tensor, mask: Tensor | None = None) -> Tensor:
        """[rows, hidden] after the final norm -> [rows, vocab_size].

        `mask` skips parts of the vocabulary, as in `Ops.linear_where`. A soft-capped head ignores it, because the cap
        would turn the skipped logits from -inf into -cap.
        """
        normed = scaled(ops, normed, self.logit_scale)
        if mask is None or self._logit_cap:
            return soft_cap(ops, ops.linear(normed, self.head), self._logit_cap)
        return ops.linear_where(normed, self.head, mask)


class Decoder(Network):
    """A network whose layers come from `build_layer` and share one rotary embedding."""

    def __init__(self, build_layer: LayerBuilder, config: Config, params: Parameters) -> None:
        super().__init__(config, params)
        self.rope = Rope(params, rope_config(config), self.sizes.head_dim)
        self.layers = [
            build_layer(config, params / "model.layers" / i, i, self.cache_specs) for i in range(self.sizes.layers)
        ]

    def forward(self, ops: Ops, context: Context, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        rotation = self.rope(ops, positions)
        states = [scaled(ops, ops.embed(self.embedding, tokens), self.embedding_scale)]
        for layer in self.layers:
            states.append(layer(ops, context, states[-1], rotation))
        return states
