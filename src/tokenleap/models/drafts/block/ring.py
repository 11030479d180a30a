"""Runs a backbone in this process. Each sequence's context is a ring buffer of keys and values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenleap.backends.cache import AttentionSpec, Cache
from tokenleap.backends.interface import Array, Context, Ops, Runtime, Tensor
from tokenleap.models.drafts.block.backbone import Backbone


class Block(NamedTuple):
    """The backbone's output, [sequences * block_size, hidden]."""

    normed: Array
    raw: Array  # before the final norm


class Ring:
    """One sequence's context: positions `cache.first` to `length`, of which it holds the last `capacity`."""

    def __init__(self, cache: Cache, capacity: int) -> None:
        self.cache = cache
        self._capacity = capacity

    @property
    def length(self) -> int:
        return len(self.cache.tokens)

    def rewind(self, length: int) -> None:
        """Continues at position `length`, keeping what the ring still holds of the context before that."""
        first = max(self.cache.first, self.length - self._capacity) if length <= self.length else length
        self.cache.resume(length, first)


class RingRunner:
    def __init__(self, backbone: Backbone, runtime: Runtime, prefill_chunk: int) -> None:
        self.backbone = backbone
        self._runtime, self._prefill_chunk = runtime, prefill_chunk

        def write_kv(ops: Ops, context: Context, features: Tensor, positions: Tensor) -> dict[str, Tensor]:
            backbone.write_kv(ops, context, features, positions)
            return {}

        def forward(ops: Ops, context: Context, embeddings: Tensor, positions: Tensor) -> dict[str, Tensor]:
            return dict(zip(Block._fields, backbone.forward(ops, context, embeddings, positions), strict=True))

        self._write_kv, self._forward = runtime.compile(write_kv), runtime.compile(forward)

    def new_ring(self, spare: int = 0) -> Ring:
        """`spare` is how far it can be rewound with no loss."""
        capacity = self.backbone.max_context + self.backbone.block_size + spare
        specs = [replace(spec, window=0) for spec in self.backbone.cache_specs if isinstance(spec, AttentionSpec)]
        return Ring(
            self._runtime.new_cache(specs, capacity + max(self._prefill_chunk, self.backbone.block_size)), capacity
        )

    def add(self, ring: Ring, features: Array) -> None:
        for start in range(0, len(features), self._prefill_chunk):
            chunk = features[start : start + self._prefill_chunk]
            segment, positions = ring.cache.extend([0] * len(chunk), range(-1, len(chunk) - 1))
            written = 0
            try:
                self._write_kv([segment], features=chunk, positions=positions)
                written = len(chunk)
            finally:
                ring.cache.keep(range(written))

    def run(self, rings: Sequence[Ring], embeddings: Array) -> Block:
        """Each ring's block follows its context. The block's own keys and values are dropped."""
        size = self.backbone.block_size
        segments, positions = zip(*(ring.cache.extend([0] * size, range(-1, size - 1)) for ring in rings), strict=True)
        try:
            return Block(
                **self._forward(segments, embeddings=embeddings, positions=[p for own in positions for p in own])
            )
        finally:
            for ring in rings:
                ring.cache.keep([])
