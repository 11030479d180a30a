"""Counts the bytes that one engine's caches have allocated on their device, and makes room for more."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol, TypeVar

_T = TypeVar("_T")


class Idle(Protocol):
    """Something that is kept only in case a later prompt can use it."""

    @property
    def in_use(self) -> bool:
        """Whether a running sequence shares its memory, so that evicting it would free none."""

    def evict(self) -> bool:
        """Gives up its memory, unless others must go first. Returns whether it did."""


class Pool(Protocol):
    @property
    def allocated(self) -> int: ...
    @property
    def in_use(self) -> int: ...
    @property
    def spare(self) -> int: ...
    def trim(self) -> None:
        """Returns its spare bytes to the device."""


class MemoryBudget:
    """Allocated bytes are *in use* by running sequences, *idle* in the prefix cache, or *spare* for the next block.

    They stay within `limit`, and within what `free_memory` says that the device has left. With `overdraft`, running
    sequences may exceed both once nothing else can be freed, so that a request that runs alone is never refused early.
    """

    def __init__(self, limit: float = math.inf, free_memory: Callable[[], float] = lambda: math.inf) -> None:
        self.limit = limit
        self.overdraft = True
        self.pools: list[Pool] = []
        self.state_bytes = 0  # The recurrent layers of running sequences take these.
        self.snapshot_bytes = 0  # Copies of such layers take these.
        self._free_memory = free_memory
        self._idle: OrderedDict[Idle, None] = OrderedDict()  # The least recently used comes first.

    @property
    def allocated(self) -> int:
        return sum(pool.allocated for pool in self.pools) + self.state_bytes + self.snapshot_bytes

    @property
    def in_use(self) -> int:
        return sum(pool.in_use for pool in self.pools) + self.state_bytes

    @property
    def idle(self) -> int:
        return self.allocated - self.in_use - sum(pool.spare for pool in self.pools)

    def room(self) -> float:
        """How much more can be allocated without freeing anything."""
        return min(self.limit - self.allocated, self._free_memory())

    def can_use(self, more: int) -> bool:
        """Whether running sequences can have that many more bytes, if all that is idle or spare makes way."""
        return more <= self.room() + self.allocated - self.in_use

    def allocate(self, cost: Callable[[], int], make: Callable[[], _T], *, optional: bool = False) -> _T:
        """Frees memory until `make` succeeds within the budget, or raises MemoryError.

        `cost` is what `make` would allocate now. Something `optional` gets no overdraft.
        """
        failure = None
        while True:
            if not (needed := cost()) or needed <= self.room():
                try:
                    return make()
                except MemoryError as error:
                    failure = str(error)
            if not self._free_some():
                if failure is None and self.overdraft and not optional:
                    return make()
                raise MemoryError(failure or "the cache's budget is used up")

    def touch(self, entry: Idle) -> None:
        """Makes it the last to be evicted."""
        self._idle[entry] = None
        self._idle.move_to_end(entry)

    def evict(self, entry: Idle) -> bool:
        if not entry.evict():
            return False
        del self._idle[entry]
        return True

    def settle(self) -> None:
        """Gets back within `limit` after an overdraft, as far as idle and spare bytes allow."""
        while self.allocated > self.limit and self._free_some():
            pass

    def evict_all(self, *, in_use_too: bool = False) -> bool:
        """Returns whether there was anything to evict."""
        before = len(self._idle)
        while self._evict_oldest(in_use_too):
            pass
        return len(self._idle) < before

    def free_all(self) -> bool:
        """Returns all that is idle or spare to the device. Returns whether there was any."""
        before = self.allocated
        self.evict_all()
        for pool in self.pools:
            pool.trim()
        return self.allocated < before

    def _free_some(self) -> bool:
        for pool in self.pools:
            if pool.spare:
                pool.trim()
                return True
        return self._evict_oldest()

    def _evict_oldest(self, in_use_too: bool = False) -> bool:
        candidates = (entry for entry in self._idle if in_use_too or not entry.in_use)
        return any(map(self.evict, candidates))  # The search stops before the iterator can see the change.
