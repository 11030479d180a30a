"""Counts the bytes that engines' caches have allocated on their device, and makes room for more."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Protocol, TypeVar

_T = TypeVar("_T")
_ticks = count()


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

    A budget counts one engine's bytes. Those that have `joined` a group keep to the limit together, and make room for
    one another, so one thread must use them all.
    """

    def __init__(self, limit: float = math.inf, free_memory: Callable[[], float] = lambda: math.inf) -> None:
        self.limit = limit
        self.overdraft = True
        self.pools: list[Pool] = []
        self.state_bytes = 0  # The recurrent layers of running sequences take these.
        self.snapshot_bytes = 0  # Copies of such layers take these.
        self._free_memory = free_memory
        self._idle: OrderedDict[Idle, int] = OrderedDict()  # Each has its last use, and the earliest comes first.
        self._group: list[MemoryBudget] | None = None

    def join(self, group: list["MemoryBudget"]) -> None:
        """Adds this budget to the list, which all of its members share."""
        self._group = group
        group.append(self)

    def leave(self) -> None:
        if self._group:
            self._group.remove(self)
        self._group = None

    @property
    def _members(self) -> Sequence["MemoryBudget"]:
        return self._group or (self,)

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
        return min(self.limit - sum(each.allocated for each in self._members), self._free_memory())

    def can_use(self, more: int) -> bool:
        """Whether running sequences can have that many more bytes, if all that is idle or spare makes way."""
        return more <= self.room() + sum(each.allocated - each.in_use for each in self._members)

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
        self._idle[entry] = next(_ticks)
        self._idle.move_to_end(entry)

    def evict(self, entry: Idle) -> bool:
        if not entry.evict():
            return False
        del self._idle[entry]
        return True

    def settle(self) -> None:
        """Gets back within `limit` after an overdraft, as far as idle and spare bytes allow."""
        while sum(each.allocated for each in self._members) > self.limit and self._free_some():
            pass

    def evict_all(self, *, in_use_too: bool = False) -> bool:
        """Evicts only this engine's entries. Returns whether there were any."""
        before = len(self._idle)
        while _evict_oldest([self], in_use_too):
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
        for pool in (pool for each in self._members for pool in each.pools):
            if pool.spare:
                pool.trim()
                return True
        return _evict_oldest(self._members)


def _evict_oldest(budgets: Sequence[MemoryBudget], in_use_too: bool = False) -> bool:
    def candidates(budget: MemoryBudget) -> Iterator[tuple[int, MemoryBudget, Idle]]:
        return ((used, budget, entry) for entry, used in budget._idle.items() if in_use_too or not entry.in_use)

    # The search stops before an iterator can see the change.
    return any(budget.evict(entry) for _, budget, entry in heapq.merge(*map(candidates, budgets)))
