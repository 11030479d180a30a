"""Counts recurrent layers' notes of pending nodes in the caches' budget. A prefill chunk's may take half a gigabyte.

Each sequence is charged for `OWN_NODES` with its state, which is enough for an ordinary step. Only one prefill chunk is
in a pass at a time, so all sequences share the room for that.
"""

from collections.abc import Callable, Sequence

from tokenleap.backends.budget import MemoryBudget
from tokenleap.backends.cache_specs import AttentionSpec, CacheSpec
from tokenleap.backends.gpu.buffers import Region, ceil_div
from tokenleap.backends.gpu.cache_map import node_notes

OWN_NODES = 16


def rounded_nodes(nodes: int) -> int:
    return ceil_div(nodes, OWN_NODES) * OWN_NODES


def sequence_bytes(specs: Sequence[CacheSpec]) -> int:
    """A sequence's committed state and its own notes."""
    recurrent = [spec for spec in specs if not isinstance(spec, AttentionSpec)]
    return sum(spec.bytes_read(0) + 4 * OWN_NODES * node_notes(spec) for spec in recurrent)


class NotesPool:
    """The notes beyond the sequences' own. It always holds room for `max_pending`, so a sequence can run alone."""

    spare = 0

    def __init__(self, node_bytes: int, max_pending: int, budget: MemoryBudget) -> None:
        self._own_bytes = OWN_NODES * node_bytes
        self._reserved = self._shared(rounded_nodes(max_pending) * node_bytes)
        self._lent = 0
        self._budget = budget
        if node_bytes:
            budget.pools.append(self)

    @property
    def allocated(self) -> int:
        return max(self._reserved, self._lent)

    @property
    def in_use(self) -> int:
        return self.allocated

    def trim(self) -> None:
        """Nothing is spare."""

    def grow(self, old_bytes: int, new_bytes: int, make: Callable[[], Region]) -> Region:
        """Makes room for a sequence's notes to grow, and returns what `make` allocates. May raise MemoryError."""
        more = self._shared(new_bytes) - self._shared(old_bytes)
        notes = self._budget.allocate(lambda: max(self._lent + more - self.allocated, 0), make)
        self._lent += more
        return notes

    def give_back(self, nbytes: int) -> None:
        self._lent -= self._shared(nbytes)

    def _shared(self, nbytes: int) -> int:
        return max(nbytes - self._own_bytes, 0)
