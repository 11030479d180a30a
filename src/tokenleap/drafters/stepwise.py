"""What drafters share that run a network once for each level of the tree."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenleap.backends.cache import Cache
from tokenleap.backends.interface import Array
from tokenleap.drafters.protocol import ROOT, Drafter, DrafterContext, DraftPass, DraftPasses, DraftTree
from tokenleap.errors import DraftError
from tokenleap.models.runner import SequenceInput

# Unseen text up to this length rides along in the first pass; more is a backlog, fed beforehand.
_RIDE_ALONG = 8


@dataclass
class Expansion:
    """One job's progress in this step."""

    tree: DraftTree
    state: Any
    unseen: int  # tokens before the anchor that the network has yet to be fed
    pending: dict[int, int] = field(default_factory=dict)  # the cache's node for each tree node that has been run
    outputs: dict[int, Array] = field(default_factory=dict)  # what a node's row leaves for its children's rows
    nodes: list[int] = field(default_factory=list)  # to run next

    def next_input(self, cache: Cache) -> SequenceInput:
        """The unseen text and the next nodes, which then count as run."""
        tree = self.tree
        _, tokens, parents, _ = SequenceInput.chain(cache, tree.token_ids[-1 - self.unseen : -1])
        for node in self.nodes:
            self.pending[node] = cache.num_pending + len(tokens)
            parents.append(self.pending[node] - 1 if node == ROOT else self.pending[tree.parents[node]])
            tokens.append(tree.tokens[node])
        self.unseen = 0
        return SequenceInput(cache, tokens, parents, len(self.nodes))


def rows_of(expansions: Sequence[Expansion]) -> list[tuple[Expansion, int]]:
    """The node behind each row of a pass's logits."""
    return [(expansion, node) for expansion in expansions for node in expansion.nodes]


class StepwiseDrafter(Drafter):
    """Each pass runs the tree's most promising nodes, whoever proposed them, so it checks lookup's guesses at once."""

    needs_parents = False  # if so, a node cannot run in the same pass as its parent

    def __init__(self, ctx: DrafterContext) -> None:
        self.ctx = ctx

    def settle(self, tree: DraftTree, state: Any) -> int:
        """Resolves what the last step left pending. Returns how many tokens before the anchor are unseen."""
        raise NotImplementedError

    def catch_up(self, state: Any, tokens: list[int]) -> None:
        """Feeds and commits the next unseen tokens."""
        raise NotImplementedError

    def run(self, expansions: Sequence[Expansion]) -> Array:
        """The logits after each growth's `nodes`."""
        raise NotImplementedError

    def propose(self, trees: Sequence[DraftTree], states: Sequence[Any]) -> DraftPasses:
        expansions = [
            Expansion(tree, state, self.settle(tree, state)) for tree, state in zip(trees, states, strict=True)
        ]
        while True:
            for expansion in expansions:
                expansion.nodes = expansion.tree.frontier(expansion.pending)
                if self.needs_parents:
                    expansion.nodes = [
                        n for n in expansion.nodes if n == ROOT or expansion.tree.parents[n] in expansion.pending
                    ]
            active = [expansion for expansion in expansions if expansion.nodes]
            if not active:
                return
            behind = [expansion for expansion in active if expansion.unseen > _RIDE_ALONG]
            backlog = sum(expansion.unseen for expansion in behind)
            rows = sum(len(expansion.nodes) + expansion.unseen for expansion in active) - backlog
            yield DraftPass([expansion.nodes for expansion in expansions], rows, backlog, repeats=True)
            for expansion in behind:
                while chunk := expansion.tree.token_ids[-1 - expansion.unseen : -1][: self.ctx.prefill_chunk]:
                    self.catch_up(expansion.state, chunk)
                    expansion.unseen -= len(chunk)
            self._offer(active, self.run(active))

    def _offer(self, expansions: Sequence[Expansion], logits: Array) -> None:
        for row, (expansion, node) in enumerate(rows_of(expansions)):
            tree, rule = expansion.tree, expansion.tree.sampling_rule(node)
            best = self.ctx.runtime.rank(logits, row, rule, tree.width)
            if not best and not rule.adjust:  # a grammar may rule out all of a reduced vocabulary
                raise DraftError("its logits are not finite; its weights may be damaged, or made for another model")
            for token, share in best:
                tree.add_proposal(self.name, node, token, share)
