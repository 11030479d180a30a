"""Grows draft trees from a block's rows: first the likeliest chain, in one call, then branches, best first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenleap.backends.interface import Array, Context, Ops, SamplingRule, Tensor
from tokenleap.drafters.protocol import ROOT, DrafterContext, DraftPass, DraftPasses, DraftTree
from tokenleap.errors import DraftError
from tokenleap.models.drafts.block.heads import Heads, Scores
from tokenleap.models.drafts.block.ring import Block

_Offers = list[tuple[int, float]]


class _Expanded(NamedTuple):
    """A node that has its children."""

    depth: int
    memory: Array | None  # the recurrent head's, for those children


@dataclass
class _Expansion:
    tree: DraftTree
    index: int  # among the sequences in the block
    expanded: dict[int, _Expanded] = field(default_factory=dict)
    by_depth: dict[int, _Offers] = field(default_factory=dict)
    nodes: list[int] = field(default_factory=list)  # to expand next

    def depth(self, node: int) -> int:
        return 0 if node == ROOT else self.depth(self.tree.parents[node]) + 1


class TreeGrower:
    def __init__(self, name: str, heads: Heads, block_size: int, ctx: DrafterContext) -> None:
        self._name, self._heads, self._ctx = name, heads, ctx
        self._block_size, self._length = block_size, block_size - heads.first_row
        self._chain = ctx.runtime.compile(self._chain_pass)
        self._branch = ctx.runtime.compile(self._branch_pass)

    def grow(self, trees: Sequence[DraftTree], wanted: Sequence[bool], block: Block) -> DraftPasses:
        """`block` has rows for the jobs that are `wanted`."""
        chosen = [tree for tree, is_wanted in zip(trees, wanted, strict=True) if is_wanted]
        expansions = [_Expansion(tree, index) for index, tree in enumerate(chosen)]
        chain = self._offer_chains(expansions, block)
        while True:
            for expansion in expansions:
                expansion.nodes = self._frontier(expansion)
            rows = sum(len(expansion.nodes) for expansion in expansions)
            if not rows:
                return
            own = iter(expansions)
            yield DraftPass([next(own).nodes if is_wanted else [] for is_wanted in wanted], rows, kind="branch")
            if self._heads.sequential:
                self._offer_branches(expansions, block, chain["plain"], rows)
            else:
                self._offer_again(expansions, chain)

    def _chain_pass(
        self, ops: Ops, context: Context, normed: Tensor, raw: Tensor, rows: Tensor, anchors: Tensor, **steps: Tensor
    ) -> dict[str, Tensor]:
        """`rows` lists the block's rows by depth and then by sequence, which is also the order of the results."""
        normed, raw = ops.gather(normed, rows), ops.gather(raw, rows)
        plain = self._heads.plain_logits(ops, normed)
        previous, memory, results = anchors, None, []
        for depth in range(self._length):
            own = (ops.gather(x, steps[f"rows{depth}"]) for x in (plain, normed, raw))
            scores = self._heads.scores(ops, next(own), next(own), next(own), previous, memory)
            result = self._results(ops, scores)
            previous, memory = ops.choose(result["logits"], steps[f"rules{depth}"]), scores.memory
            tokens = ops.as_floats(previous)
            results.append(
                result | {"facts": tokens if scores.confidence is None else ops.concat([tokens, scores.confidence])}
            )
        return {name: ops.stack([result[name] for result in results]) for name in results[0]} | {"plain": plain}

    def _branch_pass(
        self,
        ops: Ops,
        context: Context,
        plain: Tensor,
        normed: Tensor,
        raw: Tensor,
        tokens: Tensor,
        memory: Tensor | None = None,
    ) -> dict[str, Tensor]:
        scores = self._heads.scores(ops, plain, normed, raw, tokens, memory)
        return self._results(ops, scores) | ({} if scores.confidence is None else {"facts": scores.confidence})

    def _results(self, ops: Ops, scores: Scores) -> dict[str, Tensor]:
        temperature = self._ctx.tree_temperature
        logits = scores.logits if temperature == 1 else ops.multiply(scores.logits, 1 / temperature)
        return {"logits": self._heads.by_target_id(ops, logits)} | (
            {} if scores.memory is None else {"memory": scores.memory}
        )

    def _offer_chains(self, expansions: Sequence[_Expansion], block: Block) -> Mapping[str, Array]:
        count, depths = len(expansions), range(self._length)
        steps = {f"rows{depth}": list(range(depth * count, (depth + 1) * count)) for depth in depths}
        for depth in depths:
            steps[f"rules{depth}"] = [
                word for g in expansions for word in self._tempered(g.tree.sampling_rule_at(depth)).as_ints()
            ]
        rows = [self._block_row(expansion, depth) for depth in depths for expansion in expansions]
        chain = self._chain(
            [], **block._asdict(), rows=rows, anchors=[g.tree.token_ids[-1] for g in expansions], **steps
        )
        facts = self._ctx.runtime.to_numpy(chain["facts"]).tolist()
        for expansion in expansions:
            node: int | None = ROOT
            for depth in depths:
                if node is None:
                    break
                row = depth * count + expansion.index
                token, *confidence = facts[row]
                expansion.by_depth[depth] = offers = self._offers(
                    expansion.tree, node, chain["logits"], row, confidence
                )
                node = self._expand(expansion, node, depth, offers, chain, row).get(int(token))
        return {**chain, "facts": facts}

    def _offer_again(self, expansions: Sequence[_Expansion], chain: Mapping[str, Array]) -> None:
        """Without a sequential head, all nodes of one depth have the same children."""
        for expansion in expansions:
            for node in expansion.nodes:
                depth = expansion.depth(node)
                row = depth * len(expansions) + expansion.index
                if depth not in expansion.by_depth or expansion.tree.sampling_rule(node).adjust:
                    expansion.by_depth[depth] = self._offers(
                        expansion.tree, node, chain["logits"], row, chain["facts"][row][1:]
                    )
                self._expand(expansion, node, depth, expansion.by_depth[depth], chain, row)

    def _offer_branches(self, expansions: Sequence[_Expansion], block: Block, plain: Array, count: int) -> None:
        runtime = self._ctx.runtime
        nodes = [(expansion, node, expansion.depth(node)) for expansion in expansions for node in expansion.nodes]
        rows = [self._block_row(expansion, depth) for expansion, _, depth in nodes]
        inputs = {
            "normed": block.normed[rows],
            "raw": block.raw[rows],
            "tokens": [g.tree.tokens[node] for g, node, _ in nodes],
        }
        if self._heads.markov and self._heads.markov.joint:
            inputs["memory"] = runtime.join([g.expanded[g.tree.parents[node]].memory for g, node, _ in nodes], 0)
        out = self._branch([], plain=plain[[depth * len(expansions) + g.index for g, _, depth in nodes]], **inputs)
        facts = runtime.to_numpy(out["facts"]).tolist() if "facts" in out else [[]] * count
        for row, (expansion, node, depth) in enumerate(nodes):
            self._expand(
                expansion, node, depth, self._offers(expansion.tree, node, out["logits"], row, facts[row]), out, row
            )

    def _frontier(self, expansion: _Expansion) -> list[int]:
        """Nodes beyond the block, as other drafters propose, count as expanded. A node waits for its parent."""
        while True:
            nodes = expansion.tree.frontier(expansion.expanded)
            beyond = [node for node in nodes if expansion.depth(node) >= self._length]
            if not beyond:
                return [node for node in nodes if expansion.tree.parents[node] in expansion.expanded]
            expansion.expanded |= dict.fromkeys(beyond, _Expanded(self._length, None))

    def _expand(
        self, expansion: _Expansion, node: int, depth: int, offers: _Offers, out: Mapping[str, Array], row: int
    ) -> dict[int, int | None]:
        expansion.expanded[node] = _Expanded(depth, out["memory"][[row]] if "memory" in out else None)
        return {token: expansion.tree.add_proposal(self._name, node, token, chance) for token, chance in offers}

    def _offers(self, tree: DraftTree, node: int, logits: Array, row: int, confidence: Sequence[float]) -> _Offers:
        """`confidence` holds the confidence head's logit, if there is such a head."""
        rule = self._tempered(tree.sampling_rule(node))
        ranked = self._ctx.runtime.rank(logits, row, rule, tree.width)
        if (not ranked and not rule.adjust) or not all(map(math.isfinite, confidence)):
            raise DraftError("its output is not finite. Its weights may be damaged, or made for another model")
        if not ranked or not confidence:
            return ranked
        rating = 0.5 + math.tanh(confidence[0] / 2) / 2
        if rating < self._ctx.min_confidence:
            return []
        # The head rates the whole row and the share one token of it, so each knows something that the other does not.
        (token, share), *others = ranked
        first = math.sqrt(rating * share)
        return [
            (token, first),
            *((other, min(s * min((1 - first) / (1.0001 - share), 1), first)) for other, s in others),
        ]

    def _tempered(self, rule: SamplingRule) -> SamplingRule:
        """For logits that have been divided by the tree's temperature: the same pick, with other shares."""
        temperature = rule.filter.temperature / self._ctx.tree_temperature
        return rule._replace(filter=rule.filter._replace(temperature=temperature))

    def _block_row(self, expansion: _Expansion, depth: int) -> int:
        return expansion.index * self._block_size + self._heads.first_row + depth
