"""What each kind of layer keeps of the tokens before."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

KV_QUANTS = ("none", "q8_0")


@dataclass(frozen=True)
class AttentionSpec:
    """A layer of keys and values: for every token, or for those in a sliding `window`."""

    heads: int
    head_dim: int
    window: int = 0
    quantized: bool = False  # Each key and value is held as bytes and a float scale, not in half precision.
    latent: bool = False  # A token's value is also its key, and is held once.

    @property
    def vectors(self) -> int:
        """For each token and head."""
        return 1 if self.latent else 2

    def bytes_read(self, length: int) -> int:
        """How much of the layer a pass reads after `length` tokens."""
        vector_bytes = self.head_dim + 4 if self.quantized else 2 * self.head_dim
        return self.vectors * self.heads * vector_bytes * min(length, self.window or length)


@dataclass(frozen=True)
class HistorySpec:
    """The last `kept` inputs of a short convolution."""

    width: int
    kept: int

    def bytes_read(self, length: int) -> int:
        return 4 * self.width * self.kept


@dataclass(frozen=True)
class DeltaSpec:
    """The state of the gated delta rule."""

    heads: int
    key_dim: int
    value_dim: int

    def bytes_read(self, length: int) -> int:
        return 4 * self.heads * self.key_dim * self.value_dim


@dataclass(frozen=True)
class RowsSpec:
    """`width` floats for every token, such as the target's hidden states that a drafter reads later."""

    width: int


CacheSpec: TypeAlias = AttentionSpec | HistorySpec | DeltaSpec
BlockSpecs: TypeAlias = Sequence[AttentionSpec] | RowsSpec  # These say what one block holds.


def with_kv_quant(specs: Sequence[CacheSpec], kv_quant: str) -> list[CacheSpec]:
    quantized = kv_quant != "none"
    return [replace(spec, quantized=quantized) if isinstance(spec, AttentionSpec) else spec for spec in specs]


def without_windows(specs: Sequence[CacheSpec]) -> list[CacheSpec]:
    """Layers that keep every token, whatever they attend to, so that a text can go on from any prefix."""
    return [replace(spec, window=0) if isinstance(spec, AttentionSpec) else spec for spec in specs]
