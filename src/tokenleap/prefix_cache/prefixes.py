"""One network's prefix cache: a sequence starts from the longest prefix in memory or on disk, and adds its own."""

from collections.abc import Sequence
from contextlib import suppress

from tokenleap.backends.blocks import BLOCK_SLOTS, BlockTable
from tokenleap.backends.budget import MemoryBudget
from tokenleap.backends.cache import Cache, CacheLayout
from tokenleap.prefix_cache.disk import MIN_GAIN, DiskPrefixes
from tokenleap.prefix_cache.folder import PrefixFolder
from tokenleap.prefix_cache.keys import Filing, tokens_of
from tokenleap.prefix_cache.tree import Match, PrefixTree


class CacheManager:
    """What all the caches of one engine have in common: the budget, and where prefixes may be kept."""

    def __init__(self, budget: MemoryBudget | None = None, folder: PrefixFolder | None = None) -> None:
        self.budget = budget or MemoryBudget()
        self.folder = folder
        self.in_memory = True


class PrefixCache:
    """`others` are further tables with a slot for each of a cache's tokens. They are shared and stored with its own.

    `label` names the files on disk, and `identity` the weights and the arithmetic that fill the tables.
    """

    def __init__(self, manager: CacheManager, layout: CacheLayout, label: str, identity: str) -> None:
        self._manager = manager
        self.tree = PrefixTree(manager.budget, layout.needs_snapshots)
        self._on_disk = None
        if manager.folder:
            self._on_disk = DiskPrefixes(manager.folder, label, identity + layout.description, layout.needs_snapshots)

    @property
    def _disk(self) -> DiskPrefixes | None:
        return self._on_disk if self._manager.folder else None

    def resume(self, cache: Cache, keys: Sequence[int], others: Sequence[BlockTable] = ()) -> int:
        """Moves the cache, which holds a start of the text with these keys, on to the longest that is cached.

        Returns where the text parts from the cached ones. That is further on if a snapshot is lacking.
        """
        match = self.tree.match(keys)
        if match.length > len(cache.tokens):
            self._attach(match, cache, keys, others)
            self.tree.touch(keys[: match.length])
        if not self._disk or len(keys) - len(cache.tokens) < MIN_GAIN:
            return match.shared
        return max(match.shared, self._resume_from_disk(self._disk, cache, keys, others))

    def publish(self, cache: Cache, filing: Filing, others: Sequence[BlockTable] = (), *, final: bool) -> None:
        """Lets later sequences start from the cache's committed tokens. Only a `final` part of a block goes to disk."""
        keys, tables = filing.keys[: len(cache.tokens)], [*cache.full_tables, *others]
        if self._manager.in_memory:
            self.tree.insert(keys, tables)
        length = min(len(keys), filing.on_disk)
        if self._disk and length:
            self._disk.store(keys[: length if final else length // BLOCK_SLOTS * BLOCK_SLOTS], tables)

    def snapshot(self, cache: Cache, filing: Filing, others: Sequence[BlockTable] = (), *, lasting: bool) -> None:
        """Lets sliding and recurrent layers resume here too, if there are any, the text has keys and there is room."""
        if not cache.layout.needs_snapshots or not 0 < len(cache.tokens) <= len(filing.keys):
            return
        keys = filing.keys[: len(cache.tokens)]
        if self._disk and len(keys) <= filing.on_disk:
            self._disk.store_snapshot(cache, keys)
        if self._manager.in_memory and not self.tree.keep_snapshot_at(keys, lasting=lasting):
            with suppress(MemoryError):
                snapshot = cache.snapshot()  # Making room for it may evict a part of the path, so it comes first.
                self.tree.insert(keys, [*cache.full_tables, *others])
                self.tree.add_snapshot(keys, snapshot, lasting=lasting)

    def erase(self, keys: Sequence[int], kept: int) -> None:
        """Deletes the files that hold any of the text after its first `kept` tokens."""
        if self._disk:
            self._disk.erase(keys, kept)

    def _attach(self, match: Match, cache: Cache, keys: Sequence[int], others: Sequence[BlockTable]) -> None:
        _move_to(cache, others, [])
        for index, shares in enumerate(match.blocks):
            for table, share in zip([*cache.full_tables, *others], shares, strict=True):
                table.attach(index, share)
        if match.snapshot:
            cache.restore(match.snapshot)
        elif cache.layout.needs_snapshots:
            cache.storage.restore(None)
        _move_to(cache, others, keys[: match.length])

    def _resume_from_disk(
        self, disk: DiskPrefixes, cache: Cache, keys: Sequence[int], others: Sequence[BlockTable]
    ) -> int:
        stored = disk.find(keys)
        while stored.length >= len(cache.tokens) + MIN_GAIN:
            try:
                loaded = disk.load(stored, cache, [*cache.full_tables, *others], len(cache.tokens) // BLOCK_SLOTS)
            except MemoryError:
                loaded = False
            if loaded:
                _move_to(cache, others, keys[: stored.length])
                self.publish(cache, Filing(keys, 0), others, final=False)
                self.snapshot(cache, Filing(keys, 0), others, lasting=True)
                break
            self._attach(self.tree.match(keys), cache, keys, others)
            failed, stored = stored, disk.find(keys)  # A damaged file has been deleted by now.
            if stored == failed:
                break
        return stored.shared


def _move_to(cache: Cache, others: Sequence[BlockTable], keys: Sequence[int]) -> None:
    cache.move_to(tokens_of(keys))
    for table in others:
        table.move_to(len(keys))
