"""One network's prefix cache: a sequence starts from the longest prefix in memory or on disk, and adds its own."""

from collections.abc import Sequence
from contextlib import suppress

from tokenleap.backends.blocks import BLOCK_SLOTS, BlockTable
from tokenleap.backends.budget import MemoryBudget
from tokenleap.backends.cache import Cache, CacheLayout
from tokenleap.prefix_cache.disk import MIN_GAIN, DiskPrefixes
from tokenleap.prefix_cache.folder import PrefixFolder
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

    def resume(self, cache: Cache, tokens: Sequence[int], others: Sequence[BlockTable] = ()) -> int:
        """Moves the cache, which holds a start of `tokens`, on to the longest that is cached.

        Returns where `tokens` part from the cached texts. That is further on if a snapshot is lacking.
        """
        match = self.tree.match(tokens)
        if match.length > len(cache.tokens):
            self._attach(match, cache, tokens, others)
            self.tree.touch(cache.tokens)
        if not self._disk or len(tokens) - len(cache.tokens) < MIN_GAIN:
            return match.shared
        return max(match.shared, self._resume_from_disk(self._disk, cache, tokens, others))

    def publish(self, cache: Cache, others: Sequence[BlockTable] = (), *, final: bool, persist: bool = True) -> None:
        """Lets later sequences start from the cache's committed tokens. Only a `final` part of a block goes to disk."""
        tokens, tables = cache.tokens, [*cache.full_tables, *others]
        if self._manager.in_memory:
            self.tree.insert(tokens, tables)
        if self._disk and persist:
            self._disk.store(tokens if final else tokens[: len(tokens) // BLOCK_SLOTS * BLOCK_SLOTS], tables)

    def snapshot(self, cache: Cache, others: Sequence[BlockTable] = (), *, lasting: bool, persist: bool = True) -> None:
        """Lets sliding and recurrent layers resume here too, if there are any and there is room."""
        if not cache.layout.needs_snapshots or not cache.tokens:
            return
        if self._disk and persist:
            self._disk.store_snapshot(cache)
        self._keep_snapshot(cache, others, lasting)

    def _keep_snapshot(self, cache: Cache, others: Sequence[BlockTable], lasting: bool) -> None:
        if self._manager.in_memory and not self.tree.keep_snapshot_at(cache.tokens, lasting=lasting):
            with suppress(MemoryError):
                snapshot = cache.snapshot()  # first, since making room for it may evict a part of the path
                self.tree.insert(cache.tokens, [*cache.full_tables, *others])
                self.tree.add_snapshot(cache.tokens, snapshot, lasting=lasting)

    def _attach(self, match: Match, cache: Cache, tokens: Sequence[int], others: Sequence[BlockTable]) -> None:
        _move_to(cache, others, [])
        for index, shares in enumerate(match.blocks):
            for table, share in zip([*cache.full_tables, *others], shares, strict=True):
                table.attach(index, share)
        if match.snapshot:
            cache.restore(match.snapshot)
        elif cache.layout.needs_snapshots:
            cache.storage.restore(None)
        _move_to(cache, others, tokens[: match.length])

    def _resume_from_disk(
        self, disk: DiskPrefixes, cache: Cache, tokens: Sequence[int], others: Sequence[BlockTable]
    ) -> int:
        stored = disk.find(tokens)
        while stored.length >= len(cache.tokens) + MIN_GAIN:
            try:
                loaded = disk.load(stored, cache, [*cache.full_tables, *others], len(cache.tokens) // BLOCK_SLOTS)
            except MemoryError:
                loaded = False
            if loaded:
                _move_to(cache, others, tokens[: stored.length])
                self.publish(cache, others, final=False, persist=False)
                if stored.snapshot:
                    self._keep_snapshot(cache, others, lasting=True)
                break
            self._attach(self.tree.match(tokens), cache, tokens, others)
            failed, stored = stored, disk.find(tokens)  # a damaged file has been deleted
            if stored == failed:
                break
        return stored.shared


def _move_to(cache: Cache, others: Sequence[BlockTable], tokens: Sequence[int]) -> None:
    cache.move_to(tokens)
    for table in others:
        table.move_to(len(tokens))
