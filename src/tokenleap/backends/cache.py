"""One sequence's cache: which tokens it holds, and which rows of a pass it keeps. Backends store the numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

KV_QUANTS = ("none", "q8_0")
_MAX_SNAPSHOTS = 3


@dataclass(frozen=True)
class AttentionSpec:
    """A layer of keys and values: for every token, or with a sliding `window` in a ring."""

    heads: int
    head_dim: int
    window: int = 0
    quantized: bool = False  # bytes and a float scale for each key and value, in place of half precision

    def slots(self, total: int, max_pending: int) -> int:
        return min(total, self.window + max_pending) if self.window else total

    def bytes_read(self, length: int) -> int:
        """How much of the layer a pass reads after `length` tokens."""
        vector_bytes = self.head_dim + 4 if self.quantized else 2 * self.head_dim
        return 2 * self.heads * vector_bytes * min(length, self.window or length)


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


CacheSpec: TypeAlias = AttentionSpec | HistorySpec | DeltaSpec


def with_kv_quant(specs: Sequence[CacheSpec], kv_quant: str) -> list[CacheSpec]:
    quantized = kv_quant != "none"
    return [replace(spec, quantized=quantized) if isinstance(spec, AttentionSpec) else spec for spec in specs]


def needs_snapshots(spec: CacheSpec, slots: int, max_pending: int) -> bool:
    """Whether the layer overwrites old state (it is recurrent, or a ring), so that it cannot be truncated."""
    return not isinstance(spec, AttentionSpec) or spec.slots(slots, max_pending) < slots


class Storage(Protocol):
    needs_snapshots: bool  # whether any layer `needs_snapshots`

    def keep(self, length: int, path: Sequence[int]) -> None:
        """Commits the pending nodes of `path` after `length` tokens."""

    def save(self) -> Any:
        """A copy of the layers that need snapshots. Nothing may be pending."""

    def restore(self, saved: Any | None) -> None:
        """Puts back what `save` returned, or with None resets those layers to an empty text."""


class Segment(NamedTuple):
    """One sequence's rows in a pass: the last `rows` of its pending nodes."""

    storage: Storage
    length: int  # of the committed tokens
    parents: list[int]  # of all pending nodes
    rows: int
    first: int = 0  # earlier slots hold nothing


class Cache:
    """Committed tokens, followed by a tree of pending nodes that passes add to and `keep` resolves.

    Node i lies in slot len(tokens) + i. Its parent is an earlier node, or -1 for the last committed token.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.needs_snapshots = storage.needs_snapshots
        self.first = 0  # a draft may leave earlier slots unfilled
        self._snapshots: dict[int, Any] = {}  # by length
        self.tokens: list[int] = []
        self._pending: list[int] = []
        self._parents: list[int] = []
        self._positions: list[int] = []

    @property
    def num_pending(self) -> int:
        return len(self._pending)

    @property
    def num_snapshots(self) -> int:
        return len(self._snapshots)

    def extend(self, tokens: Sequence[int], parents: Sequence[int]) -> tuple[Segment, list[int]]:
        """Adds pending nodes for a pass to fill. Returns their segment and their positions."""
        first, positions = len(self._pending), self._positions
        for parent in parents:
            positions.append(len(self.tokens) if parent < 0 else positions[parent] + 1)
        self._pending += tokens
        self._parents += parents
        return Segment(self.storage, len(self.tokens), self._parents, len(tokens), self.first), positions[first:]

    def keep(self, path: Sequence[int]) -> None:
        """Commits a chain of pending nodes, and drops the rest."""
        kept = [self._pending[node] for node in path]
        self._pending, self._parents, self._positions = [], [], []
        self.storage.keep(len(self.tokens), path)
        self.tokens += kept

    def follow(self, tokens: Sequence[int]) -> None:
        """Commits the pending nodes whose tokens are a prefix of `tokens`, and drops the rest."""
        path: list[int] = []
        for node, (token, parent) in enumerate(zip(self._pending, self._parents, strict=True)):
            if len(path) < len(tokens) and token == tokens[len(path)] and parent == (path[-1] if path else -1):
                path.append(node)
        self.keep(path)

    def snapshot(self) -> None:
        """Lets `reuse` return to the present length, in layers that cannot be truncated."""
        if len(self._snapshots) == _MAX_SNAPSHOTS:
            del self._snapshots[min(self._snapshots)]
        self._snapshots[len(self.tokens)] = self.storage.save()

    def reuse(self, tokens: Sequence[int]) -> int:
        """Truncates the cache to the longest prefix of `tokens` that it can resume from, and returns its length."""
        self.keep([])
        length = common_prefix(self.tokens, tokens)
        if self.needs_snapshots and length < len(self.tokens):
            self._snapshots = {at: saved for at, saved in self._snapshots.items() if at <= length}
            length = max(self._snapshots, default=0)
            self.storage.restore(self._snapshots.get(length))
        del self.tokens[length:]
        return length

    def resume(self, length: int, first: int) -> None:
        """For a draft's attention layers: continues at position `length`, and treats slots before `first` as empty."""
        self.keep([])
        self.tokens = [0] * length
        self.first = min(first, length)


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
