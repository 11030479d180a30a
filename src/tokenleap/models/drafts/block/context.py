"""Runs a backbone in this process. Each sequence's context is a cache of keys and values."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenleap.backends.budget import MemoryBudget
from tokenleap.backends.cache import Cache, CacheLayout
from tokenleap.backends.cache_specs import without_windows
from tokenleap.backends.interface import Array, Context, Ops, Runtime, Tensor
from tokenleap.models.drafts.block.backbone import Backbone


class BackboneOutput(NamedTuple):
    """The hidden states of each sequence's block, [sequences * block_size, hidden]."""

    normed: Array
    raw: Array  # This is `normed` before the final norm.


class ContextRunner:
    def __init__(
        self, backbone: Backbone, runtime: Runtime, prefill_chunk: int, budget: MemoryBudget | None = None
    ) -> None:
        self.backbone = backbone
        self._prefill_chunk = prefill_chunk
        self._layout = CacheLayout(runtime, without_windows(backbone.cache_specs), backbone.max_context, budget=budget)

        def write_kv(ops: Ops, context: Context, features: Tensor, positions: Tensor) -> dict[str, Tensor]:
            backbone.write_kv(ops, context, features, positions)
            return {}

        def forward(ops: Ops, context: Context, embeddings: Tensor, positions: Tensor) -> dict[str, Tensor]:
            return dict(zip(BackboneOutput._fields, backbone.forward(ops, context, embeddings, positions), strict=True))

        self._write_kv, self._forward = runtime.compile(write_kv), runtime.compile(forward)

    def new_context(self) -> Cache:
        """Its tokens are placeholders, one for each row of features."""
        return self._layout.new_cache()

    def add(self, context: Cache, features: Array) -> None:
        for start in range(0, len(features), self._prefill_chunk):
            chunk = features[start : start + self._prefill_chunk]
            segment, positions = context.extend([0] * len(chunk), range(-1, len(chunk) - 1))
            written = 0
            try:
                self._write_kv([segment], features=chunk, positions=positions)
                written = len(chunk)
            finally:
                context.keep(range(written))

    def run(self, contexts: Sequence[Cache], embeddings: Array) -> BackboneOutput:
        """Each block follows its context. The block's own keys and values are dropped."""
        size = self.backbone.block_size
        try:
            segments, positions = zip(*(each.extend([0] * size, range(-1, size - 1)) for each in contexts), strict=True)
            return BackboneOutput(
                **self._forward(segments, embeddings=embeddings, positions=[p for own in positions for p in own])
            )
        finally:
            for context in contexts:
                context.keep([])
