"""The prefixes in memory: a trie with one block of keys in each node, and snapshots at places along its paths."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from tokenleap.backends.blocks import BLOCK_SLOTS, BlockTable, Share, blocks_for
from tokenleap.backends.budget import MemoryBudget
from tokenleap.backends.cache import Snapshot, common_prefix

_RECENT_SNAPSHOTS = 4  # A path keeps this many, apart from the lasting ones.

Keys: TypeAlias = tuple[int, ...]


@dataclass(eq=False)
class _Node:
    """Only a full node has children. They are sorted by their keys, and none is the start of another."""

    budget: MemoryBudget
    parent: "_Node | None" = None
    keys: Keys = ()
    shares: list[Share] = field(default_factory=list)  # Each table has one.
    children: list["_Node"] = field(default_factory=list)
    snapshots: dict[Keys, "_Place"] = field(default_factory=dict)  # Each is filed by the keys between this node and it.

    def position(self, keys: Keys) -> int:
        return bisect_left(self.children, keys, key=attrgetter("keys"))

    def nearest_child(self, keys: Keys) -> tuple["_Node | None", int]:
        """The child that starts most like `keys`, and how many they share."""
        position = self.position(keys)
        neighbours = self.children[max(position - 1, 0) : position + 1]
        scored = [(child, common_prefix(child.keys, keys)) for child in neighbours]
        return max([(None, 0), *scored], key=lambda pair: pair[1])

    def snapshots_along(self, keys: Keys) -> Iterator["_Place"]:
        """The furthest first."""
        for count in sorted(set(map(len, self.snapshots)), reverse=True):
            if count <= len(keys) and (place := self.snapshots.get(keys[:count])):
                yield place

    @property
    def in_use(self) -> bool:
        return any(share.block.num_tables for share in self.shares)

    def evict(self) -> bool:
        if self.children:
            return False
        assert self.parent
        del self.parent.children[self.parent.position(self.keys)]
        for place in list(self.snapshots.values()):
            self.budget.evict(place)
        for share in self.shares:
            share.drop()
        return True


@dataclass(eq=False)
class _Place:
    node: _Node
    tail: Keys
    length: int
    snapshot: Snapshot
    lasting: bool
    in_use = False

    def evict(self) -> bool:
        del self.node.snapshots[self.tail]
        self.snapshot.drop()
        return True


class Match(NamedTuple):
    """Valid until the next allocation, which may evict its parts."""

    shared: int  # The text has this many keys in common with a cached one.
    length: int  # A sequence can go on from this many of them.
    blocks: list[list[Share]]  # These hold them, by block and then by table.
    snapshot: Snapshot | None


class PrefixTree:
    def __init__(self, budget: MemoryBudget, needs_snapshots: bool) -> None:
        self._budget, self._needs_snapshots = budget, needs_snapshots
        self._root = _Node(budget)

    @property
    def num_texts(self) -> int:
        """Any thread may ask."""
        count, nodes = 0, list(self._root.children)
        while nodes:
            children = list(nodes.pop().children)
            count, nodes = count + (not children), nodes + children
        return count

    def match(self, keys: Sequence[int]) -> Match:
        path, shared = self._path(keys)
        length, snapshot = shared, None
        if self._needs_snapshots:
            place = next(self._places(path, keys[:shared]), None)
            length, snapshot = (place.length, place.snapshot) if place else (0, None)
        return Match(shared, length, [node.shares for node in path[1 : 1 + blocks_for(length)]], snapshot)

    def insert(self, keys: Sequence[int], tables: Sequence[BlockTable]) -> None:
        """Shares what the tables hold of `keys`. A full block that is here already replaces the tables' own."""
        node = self._root
        for index in range(blocks_for(len(keys))):
            own = block_of(keys, index)
            child, count = node.nearest_child(own)
            if child and count == len(own):
                for table, share in zip(tables, child.shares if count == BLOCK_SLOTS else (), strict=False):
                    table.attach(index, share)
            else:
                shares = [table.share(index) for table in tables]
                if child and count == len(child.keys):
                    outgrown, child.shares, child.keys = child.shares, shares, own
                    for share in outgrown:
                        share.drop()
                else:
                    child = _Node(self._budget, node, own, shares)
                    self._budget.touch(child)
                    node.children.insert(node.position(own), child)
            node = child
        self.touch(keys)

    def keep_snapshot_at(self, keys: Sequence[int], *, lasting: bool) -> bool:
        """Returns whether there is one after `keys`. If so, it becomes lasting when that is asked for."""
        place = next(self._places(self._path(keys)[0], keys), None)
        if place is None or place.length < len(keys):
            return False
        place.lasting |= lasting
        return True

    def add_snapshot(self, keys: Sequence[int], snapshot: Snapshot, *, lasting: bool) -> None:
        """For `keys` that have just been inserted. Unless it is `lasting`, later ones on its path displace it."""
        path = self._path(keys)[0]
        tail = block_of(keys, len(path) - 2)
        path[-2].snapshots[tail] = _Place(path[-2], tail, len(keys), snapshot, lasting)
        self.touch(keys)
        for place in [place for place in self._places(path, keys) if not place.lasting][_RECENT_SNAPSHOTS:]:
            self._budget.evict(place)

    def touch(self, keys: Sequence[int]) -> None:
        """Marks a text as used, in such an order that it is evicted from its end."""
        path, shared = self._path(keys)
        for index in reversed(range(len(path) - 1)):
            if path[index].snapshots:
                for place in path[index].snapshots_along(block_of(keys[:shared], index)):
                    self._budget.touch(place)
            self._budget.touch(path[index + 1])

    def _path(self, keys: Sequence[int]) -> tuple[list[_Node], int]:
        """The root and the nodes that have the longest prefix of `keys`, and its length."""
        path, shared = [self._root], 0
        while shared == (len(path) - 1) * BLOCK_SLOTS:
            child, count = path[-1].nearest_child(block_of(keys, len(path) - 1))
            if child is None:
                break
            path.append(child)
            shared += count
        return path, shared

    def _places(self, path: Sequence[_Node], keys: Sequence[int]) -> Iterator[_Place]:
        for index in reversed(range(len(path) - 1)):
            if path[index].snapshots:
                yield from path[index].snapshots_along(block_of(keys, index))


def block_of(keys: Sequence[int], index: int) -> Keys:
    return tuple(keys[index * BLOCK_SLOTS : (index + 1) * BLOCK_SLOTS])
