"""One request's draft tree: every drafter's proposals, merged, each with its chance of being accepted."""

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tokenleap.backends.cache import Cache
from tokenleap.backends.interface import SamplingRule
from tokenleap.drafters.lookup import LookupDrafter
from tokenleap.drafters.protocol import MAX_EXPANDED_AT_ONCE, MIN_SHARE_OF_BEST, ROOT, path_to
from tokenleap.engine.running import RunningRequest

SCHEDULES = ("auto", "chain", "tree")
_MIN_SURVIVAL = 0.04
_MIN_REST = 0.005
_LOOKUP, _MIN_LOOKUP_WEIGHT = LookupDrafter.name, 0.15

# This turns one drafter's confidences at one position, by token, into chances.
Calibrate: TypeAlias = Callable[[str, Mapping[int, float]], Mapping[int, float]]


@dataclass(frozen=True)
class DraftPolicy:
    schedule: str
    max_draft: int
    vocab_size: int
    width: int = 3

    @property
    def max_expanded(self) -> int:
        """The most nodes of one tree that a drafter runs, and so has pending in its cache."""
        return 2 * self.max_draft + MAX_EXPANDED_AT_ONCE


class MergedTree:
    """Implements the drafters' `DraftTree`. Lists are by node; the root is node 0, and a parent precedes its children.

    A node's *chance* is that of its token given its parent. Its *survival* is that of its whole path.
    """

    def __init__(self, request: RunningRequest, policy: DraftPolicy, calibrate: Calibrate) -> None:
        self.request = request
        self.token_ids = request.token_ids
        self.size = policy.max_draft
        self.width = 1 if policy.schedule == "chain" else policy.width
        self.tokens = [request.token_ids[-1]]
        self.parents = [-1]
        self.depths = [0]
        self.chances = [1.0]
        self.survivals = [1.0]
        self.drafters: list[str | None] = [None]
        self.children: list[dict[int, int]] = [{}]  # Each node finds its children by their tokens.
        # Each node has every drafter's confidence in each token.
        self.proposals: list[dict[str, dict[int, float]]] = [{}]
        drafting = request.decoding and request.asked.drafting
        # The target supplies the last token itself, so proposing it would only waste a row.
        self.max_depth = min(policy.max_draft, request.remaining - 1) if drafting else 0
        self.max_backlog = sys.maxsize
        self.min_survival = _MIN_SURVIVAL if policy.schedule == "auto" else 0.0
        self._policy = policy
        self._calibrate = calibrate

    @property
    def cache(self) -> Cache:
        return self.request.sequence.cache

    def add_proposal(self, drafter: str, parent: int, token: int, confidence: float) -> int | None:
        if not self._record(drafter, parent, token, confidence):
            return None
        self._weigh_children(parent)
        node = self.children[parent].get(token)
        if node is None or self.depths[node] == self.max_depth or not self.may_be_verified(self.survivals[node]):
            return None
        return node

    def replace_proposals(self, drafter: str, parent: int, confidences: Mapping[int, float]) -> None:
        if self.depths[parent] < self.max_depth:
            self.proposals[parent][drafter] = {}
            for token, confidence in confidences.items():
                self._record(drafter, parent, token, confidence)
            self._weigh_children(parent)

    def sampling_rule(self, node: int) -> SamplingRule:
        return self.request.sampling_rule_after(path_to(self, node))

    def sampling_rule_at(self, depth: int) -> SamplingRule:
        return self.request.sampler.sampling_rule(self.token_ids, [0] * depth)._replace(adjust=None)

    def frontier(self, expanded: Collection[int]) -> list[int]:
        nodes = [ROOT, *self.candidates()]
        nodes = [node for node in nodes if node not in expanded and self.depths[node] < self.max_depth]
        if not nodes or len(expanded) + MAX_EXPANDED_AT_ONCE > self._policy.max_expanded:
            return []
        floor = 0.0 if self._policy.schedule == "chain" else MIN_SHARE_OF_BEST * self.survivals[nodes[0]]
        wanted = (node for node in nodes[:MAX_EXPANDED_AT_ONCE] if self.survivals[node] >= floor)
        return [node for node in wanted if self.may_be_verified(self.survivals[node])]

    def candidates(self) -> list[int]:
        """The proposals that the schedule allows, likeliest first. Each comes after its parent."""
        if self._policy.schedule != "chain":
            ranked = sorted(range(1, len(self.tokens)), key=self.survivals.__getitem__, reverse=True)
        else:
            ranked = self.likeliest_path(ROOT)
        return [node for node in ranked[: self._policy.max_draft] if self.survivals[node]]

    def likeliest_path(self, node: int) -> list[int]:
        """The chain of first choices below `node`."""
        path = []
        while self.children[node]:
            node = max(self.children[node].values(), key=self.chances.__getitem__)
            path.append(node)
        return path

    def may_be_verified(self, survival: float) -> bool:
        if self._policy.schedule == "auto":
            return survival >= self.min_survival
        return (
            self._policy.schedule == "chain"
            or sum(other > survival for other in self.survivals) <= self._policy.max_draft
        )

    def _record(self, drafter: str, parent: int, token: int, confidence: float) -> bool:
        """Returns whether the proposal is possible. An end token gets no node, since nothing follows it."""
        if self.depths[parent] >= self.max_depth or not 0 <= token < self._policy.vocab_size or not confidence >= 0:
            return False
        grammar, is_new = self.request.grammar, token not in self.children[parent]
        if grammar and is_new and not grammar.allows(path_to(self, parent), token):
            return False
        self.proposals[parent].setdefault(drafter, {})[token] = min(confidence, 1.0)
        if is_new and token not in self.request.end_tokens:
            self.children[parent][token] = len(self.tokens)
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.chances.append(0.0)
            self.survivals.append(0.0)
            self.drafters.append(drafter)
            self.children.append({})
            self.proposals.append({})
        return True

    def _weigh_children(self, parent: int) -> None:
        children, by_drafter = self.children[parent], self.proposals[parent]
        if len(by_drafter) == 1:  # `_merge` would leave the chances as they are, and this is quicker.
            ((drafter, confidences),) = by_drafter.items()
            chances = self._calibrate(drafter, confidences)
            total = max(sum(chances.values()) + _MIN_REST, 1.0)
            for token, node in children.items():
                self.chances[node] = chances.get(token, 0.0) / total
        else:
            self._merge(children, by_drafter)
        stale = list(children.values())
        for node in stale:
            self.survivals[node] = self.survivals[self.parents[node]] * self.chances[node]
            stale += self.children[node].values()

    def _merge(self, children: Mapping[int, int], by_drafter: Mapping[str, Mapping[int, float]]) -> None:
        """Merges the drafters' chances as independent evidence, so that agreement raises a token.

        1 + odds(token) = the product over drafters of (1 + its chance / the chance that none of theirs is right)
        chance(token)   = odds(token) / (1 + the sum of all odds)

        Lookup's evidence is not independent, since a network has read the same text and copies from it too. So
        lookup's odds count only as far as the others are in doubt.
        """
        weights: dict[int, float] = {}  # A token's weight is 1 + its odds.
        surest: dict[int, tuple[float, str]] = {}
        doubt = 1.0
        for drafter in sorted(by_drafter, key=_LOOKUP.__eq__):
            chances = self._calibrate(drafter, by_drafter[drafter])
            rest = max(1 - sum(chances.values()), _MIN_REST)
            scale = max(doubt, _MIN_LOOKUP_WEIGHT) / rest if drafter == _LOOKUP else 1 / rest
            doubt *= rest
            for token, chance in chances.items():
                weights[token] = weights.get(token, 1.0) * (1 + chance * scale)
                if token not in surest or (chance, drafter) > surest[token]:
                    surest[token] = chance, drafter
        total = 1 + sum(weights.values()) - len(weights)
        for token, node in children.items():
            self.chances[node] = (weights.get(token, 1.0) - 1) / total  # A withdrawn token gets 0.
            if token in surest:
                self.drafters[node] = surest[token][1]
