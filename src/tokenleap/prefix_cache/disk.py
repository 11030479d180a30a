"""The prefixes on disk: the same trie as in memory, with a file for each node and each snapshot."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache as memoised
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenleap.backends.blocks import BLOCK_SLOTS, BlockTable, blocks_for
from tokenleap.backends.cache import Cache, common_prefix
from tokenleap.backends.cpu import _native
from tokenleap.prefix_cache.folder import Name, PrefixFolder, key_after
from tokenleap.prefix_cache.tree import block_of

VERSION = 1
MIN_GAIN = 16  # tokens; fewer are computed sooner than a file is read or written


class Stored(NamedTuple):
    """What the disk has of a text."""

    shared: int  # tokens in common with a stored text
    length: int  # how many of them a sequence can go on from
    blocks: list[tuple[Name, int]]  # each with the number of its tokens
    snapshot: Name | None


class DiskPrefixes:
    """`identity` must name everything outside this package that can change the bits of a block."""

    def __init__(self, folder: PrefixFolder, label: str, identity: str, needs_snapshots: bool) -> None:
        self._folder, self._needs_snapshots = folder, needs_snapshots
        self._label = re.sub(r"[^A-Za-z0-9_-]+", "_", label)[-80:]
        self._root = key_after(repr((VERSION, _code_digest(), np.__version__, identity)), ())

    def find(self, tokens: Sequence[int]) -> Stored:
        children = self._children()
        blocks: list[tuple[Name, int]] = []
        shared = 0
        while shared == len(blocks) * BLOCK_SLOTS < len(tokens):
            own, parent = block_of(tokens, len(blocks)), blocks[-1][0].key if blocks else self._root
            exact = Name(self._label, parent, key_after(parent, own), "block")
            siblings = [exact] if exact in children[parent, "block"] else children[parent, "block"]
            count, name = max(((common_prefix(self._folder.tokens(n), own), n) for n in siblings), default=(0, exact))
            if not count:
                break
            blocks.append((name, len(self._folder.tokens(name))))
            shared += count
        if not self._needs_snapshots:
            return Stored(shared, shared, blocks, None)
        length, snapshot = next(self._snapshots(children, tokens[:shared]), (0, None))
        return Stored(shared, length, blocks[: blocks_for(length)], snapshot)

    def load(self, stored: Stored, cache: Cache, tables: Sequence[BlockTable], first: int) -> bool:
        """Fills the tables from block `first` on, and the other layers. Returns False if a file was damaged or gone."""
        for index, (name, slots) in enumerate(stored.blocks[first:], first):
            try:
                with self._folder.reading(name) as file:
                    for table in tables:
                        table.load(index, slots, file)
            except OSError:
                for unusable, _ in stored.blocks[index:]:  # later ones are computed anyway, and may be damaged too
                    self._folder.delete(unusable)
                return False
        if stored.snapshot:
            try:
                with self._folder.reading(stored.snapshot) as file:
                    _load_snapshot(cache, stored.length, file)
            except OSError:
                self._folder.delete(stored.snapshot)
                return False
            self._folder.mark_used(stored.snapshot)
        self._mark_used([name for name, _ in stored.blocks])
        return True

    def store(self, tokens: Sequence[int], tables: Sequence[BlockTable]) -> None:
        """Writes the blocks that are missing. `tokens` are all that the tables hold, or end with a block."""
        affordable = int(self._folder.limit // (sum(table.pool.store.block_bytes for table in tables) + 4096))
        names = self._names(tokens[: affordable * BLOCK_SLOTS])
        self._mark_used(names)  # or they might make way for their own continuation
        for index, name in enumerate(names):
            if self._folder.holds(name):
                continue
            own = block_of(tokens, index)
            siblings = {each: self._folder.tokens(each) for each in self._children()[name.parent, "block"]}
            gain = len(own) - max((common_prefix(other, own) for other in siblings.values()), default=0)
            if len(own) < BLOCK_SLOTS and gain < (1 if self._needs_snapshots else MIN_GAIN):
                return
            if not self._folder.write(name, own, [table.read(index) for table in tables]):
                return
            self._mark_used(names[:index])
            for sibling, other in siblings.items():
                if other == own[: len(other)] and sibling != name:
                    self._folder.delete(sibling)

    def store_snapshot(self, cache: Cache) -> None:
        """Of the cache as it is, unless a stored one is hardly earlier."""
        tokens = cache.tokens
        length, name = next(self._snapshots(self._children(), tokens), (0, None))
        if len(tokens) - length >= MIN_GAIN:
            *blocks, last = self._names(tokens)
            self._mark_used(blocks)
            windows = [table.read(i) for table in cache.sliding_tables for i in table.needed_blocks(len(tokens))]
            state = cache.storage.read(cache.storage.state())
            parts = [*windows, np.array([layer.size for layer in state], np.int64).view(np.uint8), *state]
            self._folder.write(last._replace(kind="snapshot"), block_of(tokens, len(blocks)), parts)
        elif name:
            self._folder.mark_used(name)

    def _names(self, tokens: Sequence[int]) -> list[Name]:
        names, parent = [], self._root
        for index in range(blocks_for(len(tokens))):
            names.append(Name(self._label, parent, key_after(parent, block_of(tokens, index)), "block"))
            parent = names[-1].key
        return names

    def _children(self) -> dict[tuple[str, str], list[Name]]:
        """By parent and kind."""
        children = defaultdict(list)
        for name in self._folder.names():
            children[name.parent, name.kind].append(name)
        return children

    def _snapshots(
        self, children: dict[tuple[str, str], list[Name]], tokens: Sequence[int]
    ) -> Iterator[tuple[int, Name]]:
        """Those along `tokens`, each with its length. The furthest comes first."""
        for index, block in reversed(list(enumerate(self._names(tokens)))):
            own = block_of(tokens, index)
            tails = {self._folder.tokens(name): name for name in children[block.parent, "snapshot"]}
            for tail in sorted((tail for tail in tails if tail and tail == own[: len(tail)]), reverse=True):
                yield index * BLOCK_SLOTS + len(tail), tails[tail]

    def _mark_used(self, names: Sequence[Name]) -> None:
        """In such an order that a text is evicted from its end."""
        for name in reversed(names):
            self._folder.mark_used(name)


def _load_snapshot(cache: Cache, length: int, file: BufferedIOBase) -> None:
    """The file has the sliding layers' blocks, then the size of each recurrent layer's state, and then those."""
    for table in cache.sliding_tables:
        for index in table.needed_blocks(length):
            table.load(index, min(length - index * BLOCK_SLOTS, BLOCK_SLOTS), file)
    sizes = np.frombuffer(file.read(8 * len(cache.storage.state())), np.int64).tolist()
    cache.storage.restore([np.frombuffer(file.read(size), np.uint8) for size in sizes])


@memoised
def _code_digest() -> str:
    """Any change to a network or a kernel may change the bits, whether or not the version number says so."""
    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(_native.__file__)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
