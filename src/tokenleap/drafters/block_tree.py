"""Grows draft trees from the rows that a block draft's backbone has computed.

Row d of a sequence's block predicts the token that follows a node at depth d (the root has depth 0):

    logits(node) = base_logits[d] + correction(row d, the node's token, the parent's RNN state)

Only DSpark and DFlash2 have a correction. With plain DFlash, all nodes of one depth share their logits.

A node is always expanded by `TreeGrower._expand`: it takes the node's logits, runs the heads for them if they are not
known yet, and proposes the best tokens as children. Before that, one backend call computes the logits along the draft's
own best chain, so that expanding those nodes needs no further call.

In shapes, `depths` is the number of proposals per block, and `vocab` is the size of the target's vocabulary.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tokenleap.backends.interface import Array, Context, Ops, SamplingRule, Tensor
from tokenleap.drafters.protocol import ROOT, DrafterContext, DraftPass, DraftPasses, DraftTree, NotFiniteError
from tokenleap.models.drafts.block.context import BackboneOutput
from tokenleap.models.drafts.block.heads import Heads

# A path holds the tokens from below the root down to a node, so its length is the node's depth.
_Path: TypeAlias = tuple[int, ...]
_Children: TypeAlias = list[tuple[int, float]]  # Each token has its confidence, and the best comes first.


@dataclass
class _Prediction:
    """What the heads give for the token after one node."""

    logits: Array  # [rows, vocab]. This node's is `row`. The array is valid until the same program runs again.
    row: int
    confidence_logit: float | None  # This is None if the draft has no confidence head.
    rnn_state: Array | None  # [1, rank]. A recurrent Markov head leaves this for the node's children.
    children: _Children | None = None  # The ranking is kept for other nodes that share this prediction.


@dataclass
class _Expansion:
    """The progress of one sequence's tree in this step."""

    drafter: str
    tree: DraftTree
    index: int  # This is the sequence's place in the block.
    expanded: set[int] = field(default_factory=set)
    predictions: dict[_Path | int, _Prediction] = field(default_factory=dict)  # The keys come from `TreeGrower._key`.

    def path(self, node: int) -> _Path:
        return () if node == ROOT else (*self.path(self.tree.parents[node]), self.tree.tokens[node])


class _Node(NamedTuple):
    expansion: _Expansion
    number: int  # The tree knows the node by this number.
    path: _Path


class TreeGrower:
    def __init__(self, heads: Heads, block_size: int, ctx: DrafterContext) -> None:
        self._heads, self._ctx = heads, ctx
        self._block_size, self._depths = block_size, block_size - heads.first_row
        self._run_chain = ctx.runtime.compile(self._chain_pass)
        self._run_heads = ctx.runtime.compile(self._heads_pass)

    def grow(self, name: str, trees: Sequence[DraftTree], wanted: Sequence[bool], block: BackboneOutput) -> DraftPasses:
        """Adds proposals under the drafter's `name`: the best chain, then branches for as long as it is resumed.

        `block` has rows only for the trees that are `wanted`.
        """
        active = [tree for tree, is_wanted in zip(trees, wanted, strict=True) if is_wanted]
        expansions = [_Expansion(name, tree, index) for index, tree in enumerate(active)]
        chains, base_logits = self._predict_chains(expansions, block)

        def expand(nodes: Sequence[_Node]) -> list[dict[int, int | None]]:
            return self._expand(nodes, block, base_logits)

        for expansion, chain in zip(expansions, chains, strict=True):
            number: int | None = ROOT
            for depth, token in enumerate(chain):
                if number is not None:
                    number = expand([_Node(expansion, number, chain[:depth])])[0].get(token)

        while any(frontiers := [self._frontier(expansion) for expansion in expansions]):
            nodes = [node for frontier in frontiers for node in frontier]
            numbers = ([node.number for node in frontier] for frontier in frontiers)
            yield DraftPass([next(numbers) if is_wanted else [] for is_wanted in wanted], len(nodes), kind="branch")
            expand(nodes)

    def _expand(self, nodes: Sequence[_Node], block: BackboneOutput, base_logits: Array) -> list[dict[int, int | None]]:
        """Proposes each node's children. Returns, for each node, what `add_proposal` gave for each child's token."""
        if unknown := [node for node in nodes if self._key(node.path) not in node.expansion.predictions]:
            self._predict_nodes(unknown, block, base_logits)
        added = []
        for expansion, number, path in nodes:
            tree, prediction = expansion.tree, expansion.predictions[self._key(path)]
            rule = tree.sampling_rule(number)
            if prediction.children is None or rule.adjust:  # Penalties and grammars depend on the whole path.
                prediction.children = self._best_children(tree, prediction, rule)
            expansion.expanded.add(number)
            added.append({t: tree.add_proposal(expansion.drafter, number, t, c) for t, c in prediction.children})
        return added

    def _key(self, path: _Path) -> _Path | int:
        """What a node's prediction depends on."""
        return path if self._heads.sequential else len(path)

    def _frontier(self, expansion: _Expansion) -> list[_Node]:
        """The nodes to expand next: those that the tree asks for, within the block, whose parents are expanded."""
        tree, expanded = expansion.tree, expansion.expanded
        while True:
            nodes = [_Node(expansion, number, expansion.path(number)) for number in tree.frontier(expanded)]
            # Only another drafter can have proposed nodes as deep as these.
            too_deep = [node.number for node in nodes if len(node.path) >= self._depths]
            if not too_deep:
                return [node for node in nodes if tree.parents[node.number] in expanded]
            expanded.update(too_deep)

    def _best_children(self, tree: DraftTree, prediction: _Prediction, rule: SamplingRule) -> _Children:
        """The best `tree.width` tokens. Their confidences are their probabilities p, unless there is a confidence head.

        That head gives c, the chance that the best token is accepted, from the hidden state and not from p. Then:

            confidence[0] = sqrt(c * p[0])
            confidence[i] = p[i] * min((1 - confidence[0]) / (1 - p[0]), 1), and at most confidence[0]
        """
        ranked = self._ctx.runtime.rank(prediction.logits, prediction.row, self._rescaled(rule), tree.width)
        logit = prediction.confidence_logit
        if (not ranked and not rule.adjust) or (logit is not None and not math.isfinite(logit)):
            raise NotFiniteError(tree)
        if not ranked or logit is None:
            return ranked
        head_confidence = 0.5 + math.tanh(logit / 2) / 2  # This form of the sigmoid cannot overflow.
        if head_confidence < self._ctx.min_confidence:
            return []
        (best_token, best_probability), *others = ranked
        best = math.sqrt(head_confidence * best_probability)
        factor = min((1 - best) / (1.0001 - best_probability), 1)
        return [(best_token, best), *((token, min(probability * factor, best)) for token, probability in others)]

    def _rescaled(self, rule: SamplingRule) -> SamplingRule:
        """The rule that picks the same token from logits that have been divided by the tree temperature."""
        temperature = rule.filter.temperature / self._ctx.tree_temperature
        return rule._replace(filter=rule.filter._replace(temperature=temperature))

    def _predict_chains(self, expansions: Sequence[_Expansion], block: BackboneOutput) -> tuple[list[_Path], Array]:
        """Stores the predictions along each sequence's best chain. Returns the chains, and the base logits."""
        places = [(expansion, depth) for depth in range(self._depths) for expansion in expansions]
        rules = [self._rescaled(expansion.tree.sampling_rule_at(depth)) for expansion, depth in places]
        outputs = self._run_chain(
            [],
            normed=block.normed,
            raw=block.raw,
            rows=[self._block_row(expansion, depth) for expansion, depth in places],
            rules=[word for rule in rules for word in rule.as_ints()],
            anchors=[expansion.tree.token_ids[-1] for expansion in expansions],
        )
        tokens = outputs["tokens"].tolist()
        chains = [tuple(tokens[expansion.index :: len(expansions)]) for expansion in expansions]
        for (expansion, depth), prediction in zip(places, _predictions(outputs), strict=True):
            expansion.predictions[self._key(chains[expansion.index][:depth])] = prediction
        return chains, outputs["base_logits"]

    def _predict_nodes(self, nodes: Sequence[_Node], block: BackboneOutput, base_logits: Array) -> None:
        """Stores the predictions for nodes off the best chain. Only sequential heads have such predictions."""
        num_sequences = len(base_logits) // self._depths
        rows = [self._block_row(node.expansion, len(node.path)) for node in nodes]
        inputs = {
            "base_logits": base_logits[[len(node.path) * num_sequences + node.expansion.index for node in nodes]],
            "normed": block.normed[rows],
            "raw": block.raw[rows],
            "tokens": [node.path[-1] for node in nodes],
        }
        if self._heads.recurrent:
            states = [node.expansion.predictions[node.path[:-1]].rnn_state for node in nodes]
            inputs["rnn_state"] = self._ctx.runtime.join(states, 0)
        for node, prediction in zip(nodes, _predictions(self._run_heads([], **inputs)), strict=True):
            node.expansion.predictions[node.path] = prediction

    def _block_row(self, expansion: _Expansion, depth: int) -> int:
        return expansion.index * self._block_size + self._heads.first_row + depth

    def _chain_pass(
        self,
        ops: Ops,
        context: Context,
        normed: Tensor,  # [sequences * block_size, hidden]
        raw: Tensor,  # This is `normed` before the final norm.
        rows: Tensor,  # [depths * sequences]. These rows of `normed` predict. They go by depth, then by sequence.
        rules: Tensor,  # [depths * sequences * 6]. Each of those rows has its `SamplingRule.as_ints()`.
        anchors: Tensor,  # [sequences]
    ) -> dict[str, Tensor]:
        """Runs `_heads_pass` once per depth, on the tokens picked at the depth before.

        The outputs have a row for each of `rows`: those of `_heads_pass`, the picked `tokens`, and `base_logits`.
        """
        normed, raw = ops.gather(normed, rows), ops.gather(raw, rows)
        base_logits = self._heads.base_logits(ops, normed)  # One product serves all depths, so the head is read once.
        by_depth = zip(*(ops.split(x, self._depths) for x in (base_logits, normed, raw, rules)), strict=True)
        tokens, rnn_state, steps = anchors, None, []
        for depth_logits, depth_normed, depth_raw, depth_rules in by_depth:
            outputs = self._heads_pass(ops, context, depth_logits, depth_normed, depth_raw, tokens, rnn_state)
            tokens, rnn_state = ops.choose(outputs["logits"], depth_rules), outputs.get("rnn_state")
            steps.append(outputs | {"tokens": tokens})
        return {name: ops.stack([step[name] for step in steps]) for name in steps[0]} | {"base_logits": base_logits}

    def _heads_pass(
        self,
        ops: Ops,
        context: Context,
        base_logits: Tensor,  # [nodes, the draft's vocabulary]
        normed: Tensor,  # [nodes, hidden]. Each node has the block's row for its depth.
        raw: Tensor,  # This is `normed` before the final norm.
        tokens: Tensor,  # [nodes]
        rnn_state: Tensor | None = None,  # [nodes, rank]. Each node has its parent's state.
    ) -> dict[str, Tensor]:
        """Gives `logits` [nodes, vocab] and, with such heads, `confidence` [nodes, 1] and `rnn_state` [nodes, rank]."""
        logits, confidence, rnn_state = self._heads.scores(ops, base_logits, normed, raw, tokens, rnn_state)
        if self._ctx.tree_temperature != 1:
            logits = ops.multiply(logits, 1 / self._ctx.tree_temperature)
        outputs = {"logits": self._heads.by_target_id(ops, logits), "confidence": confidence, "rnn_state": rnn_state}
        return {name: output for name, output in outputs.items() if output is not None}


def _predictions(outputs: Mapping[str, Array]) -> list[_Prediction]:
    """Makes a prediction from each row of a pass's outputs."""
    logits, states = outputs["logits"], outputs.get("rnn_state")
    confidences = outputs["confidence"].tolist() if "confidence" in outputs else [[None]] * len(logits)
    return [
        _Prediction(logits, row, confidence, None if states is None else states[[row]])
        for row, (confidence,) in enumerate(confidences)
    ]
