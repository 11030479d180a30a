"""Gemma 4's assistant: a small stack that has no keys of its own, and attends to those in the target's cache."""

from copy import copy
from dataclasses import replace

from tokenleap.backends.cache_specs import AttentionSpec
from tokenleap.backends.interface import AttentionMask, Context, Ops, Tensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.errors import DraftError
from tokenleap.models import layouts
from tokenleap.models.decoder import Network
from tokenleap.models.drafts.mtp import rows_by_token
from tokenleap.models.families import gemma4
from tokenleap.models.layers import Linear, Norm, Sizes
from tokenleap.models.parameters import Parameters

ARCHITECTURES = ("gemma4_assistant", "gemma4_unified_assistant", "gemma4-assistant", "gemma4_mtp")
_CENTROIDS, _ORDERING = "masked_embedding.centroids.weight", "masked_embedding.token_ordering"
_GGUF_NAMES = {
    **dict.fromkeys(["nextn.pre_projection.weight", "mtp_pre_proj.weight"], "pre_projection.weight"),
    **dict.fromkeys(["nextn.post_projection.weight", "mtp_post_proj.weight"], "post_projection.weight"),
    **dict.fromkeys(["masked_embd_centroids.weight", "mtp_centroids.weight"], _CENTROIDS),
    **{name + end: _ORDERING for name in ("masked_embd_ordering", "mtp_token_ordering") for end in ("", ".weight")},
}


class Assistant:
    def __init__(self, config: Config, params: Parameters) -> None:
        self.sizes = sizes = Sizes.of(config)
        self.vocab_size, self.target_hidden = config.count("vocab_size"), config.count("backbone_hidden_size")
        self.window = config.count("sliding_window")
        kinds = gemma4.layer_types_of(config)
        self.kind_sizes = {kind: gemma4.sizes_of(config, kind) for kind in kinds}
        self.ropes = {kind: gemma4.rope_of(config, params, kind) for kind in self.kind_sizes}
        self.pre_projection = Linear(params / "pre_projection", sizes.hidden, 2 * self.target_hidden)
        self.layers = [  # `bound_to` sets what the layers attend to.
            gemma4.GemmaLayer(config, params / "model.layers" / index, kind, AttentionMask(), [], shared_kv_layer=0)
            for index, kind in enumerate(kinds)
        ]
        self.norm = Norm(params / "model.norm", sizes)
        self.post_projection = Linear(params / "post_projection", self.target_hidden, sizes.hidden)

        tied = config.flag("tie_word_embeddings", True) and "lm_head.weight" not in params
        name = "model.embed_tokens.weight" if tied else "lm_head.weight"
        head = params.take(name, self.vocab_size, sizes.hidden)
        params.skip("model.embed_tokens.weight", "lm_head.weight", "masked_embedding.*")
        self.centroids, fraction_read = None, 1.0
        if config.flag("use_ordered_embeddings", False):
            clusters = config.count("num_centroids", 2048)
            if self.vocab_size % clusters:
                config.refuse("num_centroids", f"it must divide the {self.vocab_size} tokens")
            self.clusters_kept = config.count("centroid_intermediate_top_k", 32, high=clusters)
            self.centroids = params.matrix(_CENTROIDS, clusters, sizes.hidden, "exact")
            # The head's rows are put in order of cluster, so that those of one cluster are read together.
            order = params.take(_ORDERING, self.vocab_size).read_ints()
            self.head_rows = params.weights.vector(rows_by_token(order, len(order), f"{params.origin}: {_ORDERING}"))
            head, fraction_read = head.reordered(order), self.clusters_kept / clusters
        self.head = params.adopt(head, "vocabulary")
        params.usage[self.head] = fraction_read

    def bound_to(self, target: Network) -> "Assistant":
        """A copy that shares the weights. Each layer attends to the target's last cache layer of its own kind."""
        if not isinstance(target, gemma4.Gemma4):
            raise DraftError("it reads the cache of a Gemma 4 model")
        bound = copy(self)
        bound.layers = list(map(copy, self.layers))
        for layer in bound.layers:
            sizes, index = self.kind_sizes[layer.kind], target.last_kv_layer.get(layer.kind, -1)
            spec = target.cache_specs[index]
            assert isinstance(spec, AttentionSpec)
            if index < 0 or spec.head_dim != sizes.head_dim or sizes.heads % spec.heads:
                raise DraftError(f"its {layer.kind} heads do not fit the target's keys")
            # The anchor's own position is part of the window, although it has no key yet.
            window = max(min(self.window, spec.window) - 1, 1) if spec.window else 0
            layer.attention = attention = copy(layer.attention)
            attention.cache_layer = index
            attention.style = replace(attention.style, mask=AttentionMask(window, from_anchor=True, causal=False))
        return bound

    def __call__(self, ops: Ops, context: Context, embeddings: Tensor, states: Tensor, positions: Tensor) -> Tensor:
        """The normed state, [rows, hidden]. `embeddings` are the target's, and every position is the anchor's."""
        rotations = {kind: rope(ops, positions) for kind, rope in self.ropes.items()}
        x = self.pre_projection(ops, ops.concat([ops.multiply(embeddings, self.target_hidden**0.5), states]))
        for layer in self.layers:
            x = layer(ops, context, x, rotations[layer.kind])
        return self.norm(ops, x)

    def logits(self, ops: Ops, normed: Tensor) -> Tensor:
        if self.centroids is None:
            return ops.linear(normed, self.head)
        best = ops.keep_top(ops.linear(normed, self.centroids), self.clusters_kept)
        return ops.pick_columns(ops.linear_where(normed, self.head, best), self.head_rows)


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    standard = gemma4.standardise(checkpoint)
    tensors = {_GGUF_NAMES.get(name, name): tensor for name, tensor in standard.tensors.items()}
    if checkpoint.is_gguf:
        own = layouts.architecture_config(checkpoint)
        config = {
            "backbone_hidden_size": own.get("embedding_length_out", own.get("backbone_embedding_length")),
            "use_ordered_embeddings": _CENTROIDS in tensors and own.flag("use_ordered_embeddings", True),
            "num_centroids": tensors[_CENTROIDS].shape[0] if _CENTROIDS in tensors else None,
            "centroid_intermediate_top_k": own.get("centroid_top_k"),
        }
    else:
        keys = ("backbone_hidden_size", "use_ordered_embeddings", "num_centroids", "centroid_intermediate_top_k")
        config = {key: checkpoint.config.get(key) for key in keys}
    settings = standard.config.overlaid(config | {"hidden_size_per_layer_input": 0})
    return replace(standard, config=settings, tensors=tensors)
