"""One sequence's cache: which tokens it holds, and which rows of a pass it keeps. Backends store the numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True)
class CacheSpec:
    """What one attention layer stores."""

    heads: int
    head_dim: int

    def bytes_read(self, length: int) -> int:
        """By a pass that follows `length` tokens."""
        return 4 * self.heads * self.head_dim * length


class Storage(Protocol):
    def keep(self, length: int, path: Sequence[int]) -> None:
        """Makes the pending nodes of `path` the slots from `length` on."""


class Segment(NamedTuple):
    """One sequence's share of a pass: the last `rows` of its pending nodes."""

    storage: Storage
    length: int
    parents: list[int]
    rows: int


class Cache:
    """Committed tokens, followed by a tree of pending nodes that passes add to and `keep` resolves.

    Node i lies in slot len(tokens) + i. Its parent is an earlier node, or -1 for the last committed token.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.needs_snapshots = False
        self.tokens: list[int] = []
        self._pending: list[int] = []
        self._parents: list[int] = []
        self._positions: list[int] = []

    @property
    def num_pending(self) -> int:
        return len(self._pending)

    def extend(self, tokens: Sequence[int], parents: Sequence[int]) -> tuple[Segment, list[int]]:
        """Adds pending nodes for a pass to fill. Returns their segment and their positions."""
        first, positions = len(self._pending), self._positions
        for parent in parents:
            positions.append(len(self.tokens) if parent < 0 else positions[parent] + 1)
        self._pending += tokens
        self._parents += parents
        return Segment(self.storage, len(self.tokens), self._parents, len(tokens)), positions[first:]

    def keep(self, path: Sequence[int]) -> None:
        """Commits a chain of pending nodes, and drops the rest."""
        kept = [self._pending[node] for node in path]
        self._pending, self._parents, self._positions = [], [], []
        self.storage.keep(len(self.tokens), path)
        self.tokens += kept

    def follow(self, tokens: Sequence[int]) -> None:
        """Commits the pending nodes that spell a start of `tokens`, and drops the rest."""
        path: list[int] = []
        for node, (token, parent) in enumerate(zip(self._pending, self._parents, strict=True)):
            if len(path) < len(tokens) and token == tokens[len(path)] and parent == (path[-1] if path else -1):
                path.append(node)
        self.keep(path)

    def snapshot(self) -> None:
        """Lets `reuse` return to the present length, in layers that cannot simply be cut back."""

    def reuse(self, tokens: Sequence[int]) -> int:
        """Cuts the cache back to a start of `tokens`, as long a one as it can, and returns its length."""
        self.keep([])
        del self.tokens[common_prefix(self.tokens, tokens) :]
        return len(self.tokens)


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
