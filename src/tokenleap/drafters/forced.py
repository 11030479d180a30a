"""Drafts what a grammar leaves no choice about. Such tokens cost nothing to find, and are always right."""

from collections.abc import Callable, Sequence

from tokenleap.drafters.protocol import Drafter, DraftPasses, DraftTree, path_to


class ForcedDrafter(Drafter):
    """Belongs to one request. `forced_after` gives the tokens that must follow the output and some drafted ones."""

    name = "grammar"

    def __init__(self, forced_after: Callable[[list[int]], list[int]]) -> None:
        self._forced_after = forced_after

    def propose(self, trees: Sequence[DraftTree], states: Sequence[object]) -> DraftPasses:
        (tree,) = trees
        seen: dict[int, None] = {}
        while nodes := tree.frontier(seen):
            for node in nodes:
                if node not in seen:
                    self._extend(tree, node, seen)
        yield from ()

    def _extend(self, tree: DraftTree, node: int, seen: dict[int, None]) -> None:
        seen[node] = None
        for token in self._forced_after(path_to(tree, node)):
            seen[node] = None
            child = tree.add_proposal(self.name, node, token, 1.0)
            if child is None:
                return
            node = child
