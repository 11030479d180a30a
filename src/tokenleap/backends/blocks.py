"""Blocks of slots that sequences share by reference, and the table through which a sequence finds its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedIOBase
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.budget import MemoryBudget

BLOCK_SLOTS = 256

Bytes: TypeAlias = NDArray[np.uint8]
Memory: TypeAlias = Any  # Each backend has a type of its own for one block's memory.
_M = TypeVar("_M")


class DeviceTable(Protocol):
    """A block table in the form that a backend's passes read."""

    def __setitem__(self, index: int, memory: Memory, /) -> None: ...
    def __delitem__(self, index: int, /) -> None: ...


class BlockStore(Protocol):
    """A backend's memory for blocks of one layout. A block that is taken holds finite numbers of no meaning."""

    block_bytes: int

    @property
    def allocated(self) -> int:
        """In bytes, spare blocks included."""

    @property
    def num_spare(self) -> int: ...
    def grow(self, room: float) -> None:
        """Allocates at least one spare block, and more only within `room` bytes. May raise MemoryError."""

    def trim(self) -> None:
        """Frees the spare blocks."""

    def take(self) -> Memory: ...
    def give_back(self, memory: Memory) -> None: ...
    def new_table(self) -> DeviceTable: ...
    def copy(self, source: Memory, target: Memory, slots: int) -> None: ...
    def read(self, memory: Memory, slots: int) -> Bytes:
        """What `write` needs to bring back the first `slots` slots."""

    def write(self, memory: Memory, slots: int, file: BufferedIOBase) -> None: ...
    def rows(self, memory: Memory) -> Any:
        """For `RowsSpec`: the block as an array [BLOCK_SLOTS, width], valid until the next `grow` or `trim`."""


class SeparateBlocks(ABC, Generic[_M]):
    """The part of a `BlockStore` that counts and lends blocks, where each is an allocation of its own."""

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes, self.allocated = block_bytes, 0
        self._spare: list[_M] = []

    @abstractmethod
    def _allocate(self) -> _M: ...

    @property
    def num_spare(self) -> int:
        return len(self._spare)

    def grow(self, room: float) -> None:
        self._spare.append(self._allocate())
        self.allocated += self.block_bytes

    def trim(self) -> None:
        self.allocated -= len(self._spare) * self.block_bytes
        self._spare.clear()

    def take(self) -> _M:
        return self._spare.pop()

    def give_back(self, memory: _M) -> None:
        self._spare.append(memory)


@dataclass(eq=False, slots=True)
class Block:
    memory: Memory
    num_tables: int = 0  # This many running sequences hold it.
    num_shares: int = 0  # The prefix cache holds it this many times.
    sealed: int = 0  # Others rely on this many of its leading slots.
    writer: "BlockTable | None" = None  # Only this table may write behind the sealed slots.


class BlockPool:
    """Counts the references to a store's blocks, and keeps the store within a budget."""

    def __init__(self, store: BlockStore, budget: MemoryBudget) -> None:
        self.store = store
        self._budget = budget
        self._num_in_use = 0
        budget.pools.append(self)

    @property
    def allocated(self) -> int:
        return self.store.allocated

    @property
    def in_use(self) -> int:
        return self._num_in_use * self.store.block_bytes

    @property
    def spare(self) -> int:
        return self.store.num_spare * self.store.block_bytes

    def trim(self) -> None:
        self.store.trim()

    def new_block(self) -> Block:
        store = self.store

        def take() -> Memory:
            if not store.num_spare:
                store.grow(self._budget.room())
            return store.take()

        return Block(self._budget.allocate(lambda: 0 if store.num_spare else store.block_bytes, take))

    def count(self, block: Block, *, tables: int = 0, shares: int = 0) -> None:
        """Adds references, or removes them. A block that has none left becomes spare."""
        self._num_in_use += bool(block.num_tables + tables) - bool(block.num_tables)
        block.num_tables += tables
        block.num_shares += shares
        if not block.num_tables and not block.num_shares:
            self.store.give_back(block.memory)


class Share(NamedTuple):
    """A reference to a block's first `slots` slots, which no one overwrites while it is held."""

    pool: BlockPool
    block: Block
    slots: int

    def drop(self) -> None:
        self.pool.count(self.block, shares=-1)


class BlockTable:
    """One sequence's blocks: slot s lies in block s // BLOCK_SLOTS. The first `length` slots are committed.

    With a `window`, only that many of the last committed slots are still needed.
    """

    def __init__(self, pool: BlockPool, window: int = 0) -> None:
        self.pool, self.window = pool, window
        self.on_device = pool.store.new_table()
        self.length = 0
        self._blocks: dict[int, Block] = {}
        self._writable = 0  # The slots from `length` up to here are known to be writable.
        self._first_block = 0  # The table holds no block before this one.

    def reserve(self, end: int) -> None:
        """Makes the slots from `length` to `end` writable: allocates blocks, and copies one that others rely on."""
        if end <= self._writable:
            return
        for index in range(self.length // BLOCK_SLOTS, blocks_for(end)):
            block, committed = self._blocks.get(index), self.slots_in(index)
            if block and block.num_tables == 1 and not block.num_shares:
                block.sealed = 0
            if not block or block.writer not in (None, self) or committed < block.sealed:
                block = self._own_copy(index, committed)
            block.writer = self
        self._writable = blocks_for(end) * BLOCK_SLOTS

    def missing_bytes(self, end: int) -> int:
        """How much more it will hold at most, on its way to `end` slots."""
        wanted = min(blocks_for(end), blocks_for(self.window or end) + 2)
        must_copy = self._writable <= self.length and self.length % BLOCK_SLOTS > 0
        return max(wanted - len(self._blocks) + must_copy, 0) * self.pool.store.block_bytes

    def commit(self, count: int) -> None:
        self.length += count
        if self.window:
            self.drop_before(self.length - self.window)

    def move_to(self, length: int) -> None:
        """Goes on from slot `length`, and lets go of the blocks behind it."""
        self.length, self._writable = length, 0
        self._first_block = min(self._first_block, length // BLOCK_SLOTS)
        for index in [index for index in self._blocks if index >= blocks_for(length)]:
            self._put(index, None)

    def drop_before(self, slot: int) -> None:
        if (first := slot // BLOCK_SLOTS) > self._first_block:
            self._first_block = first
            for index in [index for index in self._blocks if index < first]:
                self._put(index, None)

    def needed_blocks(self, length: int) -> range:
        """Those that a text of `length` tokens needs in order to go on."""
        return range(max(length - (self.window or length), 0) // BLOCK_SLOTS, blocks_for(length))

    def slots_in(self, index: int) -> int:
        return min(max(self.length - index * BLOCK_SLOTS, 0), BLOCK_SLOTS)

    def share(self, index: int) -> Share:
        """The committed slots of a block."""
        block, slots = self._blocks[index], self.slots_in(index)
        block.sealed = max(block.sealed, slots)
        self.pool.count(block, shares=1)
        return Share(self.pool, block, slots)

    def attach(self, index: int, share: Share) -> None:
        """Uses a shared block, in place of any that was there."""
        if self._blocks.get(index) is not share.block:
            self._put(index, share.block)

    def read(self, index: int, slots: int) -> Bytes:
        return self.pool.store.read(self._blocks[index].memory, slots)

    def load(self, index: int, slots: int, file: BufferedIOBase) -> None:
        """Fills a new block from a file that goes on with what `read` gave for `slots` slots."""
        self._put(index, None)
        self.pool.store.write(self._own_copy(index, 0).memory, slots, file)

    def append_rows(self, rows: Any) -> None:
        """For a table of `RowsSpec`: commits an array [count, width]."""
        start = self.length
        self.reserve(start + len(rows))
        for view in self.row_views(start, start + len(rows)):
            view[:], rows = rows[: len(view)], rows[len(view) :]
            self.commit(len(view))

    def row_views(self, start: int, stop: int) -> Iterator[Any]:
        """The rows from `start` to `stop`, in pieces. Use them before anything else is allocated."""
        for index in range(start // BLOCK_SLOTS, blocks_for(stop)):
            first = index * BLOCK_SLOTS
            yield self.pool.store.rows(self._blocks[index].memory)[max(start - first, 0) : stop - first]

    def _own_copy(self, index: int, slots: int) -> Block:
        block = self.pool.new_block()
        if slots and index in self._blocks:
            self.pool.store.copy(self._blocks[index].memory, block.memory, slots)
        self._put(index, block)
        return block

    def _put(self, index: int, block: Block | None) -> None:
        old = self._blocks.pop(index, None)
        if block:
            self.pool.count(block, tables=1)
            self._blocks[index], self.on_device[index] = block, block.memory
        elif old:
            del self.on_device[index]
        if old:
            if old.writer is self:
                old.writer = None
            self.pool.count(old, tables=-1)


def blocks_for(slots: int) -> int:
    return -(-slots // BLOCK_SLOTS)
