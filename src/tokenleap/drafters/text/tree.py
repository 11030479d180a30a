"""A tree in the draft's tokens, whose probabilities are handed on to the request's tree in the target's tokens.

Each node stands for the bytes on its path, and has the product of the probabilities on that path. What its children do
not take of that is its *own mass*. The target's tokenizer cuts the node's bytes into a path of target tokens, and

    mass(target path)          = the own mass of all nodes whose target paths begin with it
    confidence(token | parent) = mass(parent + token) / mass(parent)

So if "." is followed by "\\n" (0.6) or " It" (0.4), and the target has a token ".\\n", then that token gets 0.6 of the
full stop's probability, and "." gets 0.4 with " It" certain after it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tokenleap.backends.interface import SamplingRule
from tokenleap.drafters.protocol import MAX_EXPANDED_AT_ONCE, MIN_SHARE_OF_BEST, ROOT, DraftTree
from tokenleap.drafters.text.bridge import Bridge
from tokenleap.drafters.text.transcript import Transcript
from tokenleap.drafters.text.vocabulary import whole_characters

_TargetPath: TypeAlias = tuple[int, ...]

_UNLIKELY = 1e-4  # Another drafter's guess gets this probability if it is not among the draft's own choices.
_MIN_CONFIDENCE = 0.005
_MIN_SHARE = 0.04  # A node is expanded only if it has this share of its target node's mass.
_MIN_GUESS_SURVIVAL = 0.1
_MIN_SHARE_OF_FLOOR = 0.5  # A token gets a node if it has this share of the least survival that can be verified.


@dataclass(slots=True)
class _Node:
    text: bytes  # The text starts at the root, so it begins with the seam or with a part of it.
    probability: float | None = None  # This is conditional on the parent, and None until the draft proposes it.
    expanded: bool = False
    guess: int | None = None  # Checking this node of the target's tree needs this one to be run.
    children: dict[int, int] = field(default_factory=dict)
    # There is no path inside the seam, or where the text contradicts the target's anchor.
    path: _TargetPath | None = None
    translated: bool = False
    ended: bool = False  # The node's token is one of the draft's markers.
    target_node: int = ROOT  # This is the deepest node on `path` that the target's tree has.
    share: float = 0.0  # This divides the node's probability by the mass of `target_node`.
    worth: float = 1.0  # This is its survival when it was chosen for a pass.


class TextTree:
    """Implements `TokenTree` for the small model's drafting loop."""

    def __init__(self, name: str, target: DraftTree, bridge: Bridge, transcript: Transcript, max_expanded: int) -> None:
        self.target = target
        self.token_ids = transcript.token_ids
        self.tokens, self.parents = [transcript.token_ids[-1]], [-1]
        self.width, self.max_backlog = target.width, target.max_backlog
        self._name, self._bridge, self._max_expanded = name, bridge, max_expanded
        self._transcript, self._seam = transcript, transcript.seam
        self._context = _context(bridge, target.token_ids)
        self._nodes = [_Node(b"", 1.0, guess=ROOT)]
        # Each target node has the confidences last proposed after it.
        self._published: dict[int, dict[int, float]] = {}
        self._stale = False
        for spelling in transcript.spellings:
            self._add_guess(spelling, [(len(self._seam), ROOT)])
        self._add_other_drafters_guesses()

    def rest_of_seam(self, node: int) -> bytes:
        """The bytes that must come next after the node, since the target has already written them."""
        return self._seam[len(self._nodes[node].text) :]

    def known_children(self, node: int) -> list[int]:
        return list(self._nodes[node].children)

    def target_nodes(self, nodes: Sequence[int]) -> list[int]:
        """The nodes of the target's tree that expanding these would tell more about."""
        found = (self._nodes[node] for node in nodes)
        return list(
            dict.fromkeys(n.target_node if n.probability is not None or n.guess is None else n.guess for n in found)
        )

    def replace_proposals(self, drafter: str, parent: int, confidences: Mapping[int, float]) -> None:
        """A token that is too unlikely to be verified gets no node, which spares translating it."""
        above = self._nodes[parent]
        least = _MIN_SHARE_OF_FLOOR * self.target.min_survival / above.worth
        if len(above.text) < len(self._seam):  # These are not yet divided by the probability of the seam.
            least *= max((confidences.get(token, 0.0) for token in above.children), default=0.0)
        for token, confidence in confidences.items():
            if confidence >= least or token in above.children:
                self._nodes[self._child(parent, token)].probability = confidence
        above.expanded = self._stale = True

    def sampling_rule(self, node: int) -> SamplingRule:
        """The rule has the noise of the target's position, supposing that a target token begins after the node."""
        rule = self.target.sampling_rule_at(len(self._path(self._nodes[node]) or ()))
        return SamplingRule(rule.filter, rule.key, None, self._bridge.noise_ids) if rule.filter.temperature else rule

    def frontier(self, expanded: Collection[int]) -> list[int]:
        """Hands on what the last pass found, since a node's worth is its survival in the target's tree."""
        if self._stale:
            self._publish()
        if len(expanded) + MAX_EXPANDED_AT_ONCE > self._max_expanded:
            return []
        worth = [self._worth(node) for node in self._nodes]
        for node in range(len(worth) - 1, ROOT, -1):  # A node cannot run before its parent.
            worth[self.parents[node]] = max(worth[self.parents[node]], worth[node])
        ranked = [node for node, each in enumerate(worth) if each and node not in expanded]
        ranked.sort(key=worth.__getitem__, reverse=True)
        chosen = []
        for node in ranked[:MAX_EXPANDED_AT_ONCE]:
            if worth[node] >= MIN_SHARE_OF_BEST * worth[ranked[0]] and self.target.may_be_verified(worth[node]):
                self._nodes[node].worth = worth[node]
                chosen.append(node)
        return chosen

    def _worth(self, node: _Node) -> float:
        survivals = self.target.survivals
        if node.expanded or node.ended:
            return 0.0
        own = 0.0
        if node.path is not None and len(node.path) < self.target.max_depth and node.share >= _MIN_SHARE:
            own = min(survivals[node.target_node] * node.share, 1.0)
        return own if node.guess is None else max(own, survivals[node.guess])

    def _child(self, parent: int, token: int) -> int:
        above, draft = self._nodes[parent], self._bridge.draft
        if token not in above.children:
            above.children[token] = len(self._nodes)
            ended = token in draft.markers
            self._nodes.append(_Node(above.text + (b"" if ended else draft.piece(token)), ended=ended))
            self.tokens.append(token)
            self.parents.append(parent)
        return above.children[token]

    def _add_other_drafters_guesses(self) -> None:
        """Spells them in the draft's tokens, so that one pass checks a whole run of them."""
        target, vocabulary = self.target, self._bridge.target
        wanted = {ROOT: self._seam}  # Each node maps to the text up to its end.
        for node in range(1, len(target.tokens)):
            parent, token = target.parents[node], target.tokens[node]
            likely = parent in wanted and target.survivals[node] >= _MIN_GUESS_SURVIVAL
            if likely and token not in vocabulary.markers and target.depths[node] < target.max_depth:
                wanted[node] = wanted[parent] + vocabulary.piece(token)
        for leaf in wanted.keys() - {ROOT} - {target.parents[node] for node in wanted}:
            ends, node = [], leaf
            while node >= ROOT:
                ends.append((len(wanted[node]), node))
                node = target.parents[node]
            self._add_guess(self._transcript.in_draft_tokens(wanted[leaf]), ends[::-1])

    def _add_guess(self, tokens: list[int], ends: list[tuple[int, int]]) -> None:
        """`ends` has, for each target node on the guess's path, the length of the text up to its end."""
        node = ROOT
        for token in tokens:
            node = self._child(node, token)
            own = self._nodes[node]
            guess = next((each for end, each in ends if end >= len(own.text)), ends[-1][1])
            if own.guess is None or self.target.survivals[guess] > self.target.survivals[own.guess]:
                own.guess = guess

    def _path(self, node: _Node) -> _TargetPath | None:
        if not node.translated:
            node.translated = True
            if len(node.text) >= len(self._seam):
                node.path = self._translate(node.text[len(self._seam) :])
        return node.path

    def _translate(self, text: bytes) -> _TargetPath | None:
        """The result is None if the target would have joined the start of `text` to the anchor, as in ".\\n"."""
        vocabulary, context = self._bridge.target, self._context
        whole = whole_characters(context + text)
        if len(whole) <= len(context):
            return ()
        # Some tokenizers make one token of a blank line at the end of a text, but two before a word.
        if whole.endswith(b"\n\n"):
            tokens = self._transcript.in_target_tokens(whole + b"a")[:-1]
        else:
            tokens = self._transcript.in_target_tokens(whole)
        length = skipped = 0
        while length < len(context) and skipped < len(tokens):
            length += len(vocabulary.piece(tokens[skipped]))
            skipped += 1
        return tuple(tokens[skipped:]) if length == len(context) else None

    def _publish(self) -> None:
        self._stale = False
        probabilities, mass = self._masses()
        following: dict[_TargetPath, dict[int, float]] = defaultdict(dict)
        for path, amount in mass.items():
            if path and amount > 0 and amount >= _MIN_CONFIDENCE * mass[path[:-1]]:
                following[path[:-1]][path[-1]] = amount / mass[path[:-1]]

        target_nodes: dict[_TargetPath, int] = {(): ROOT}
        paths: list[_TargetPath] = [()]
        for path in paths:
            node = target_nodes[path]
            confidences = following.get(path, {})
            if len(confidences) > self.width:
                confidences = dict(sorted(confidences.items(), key=lambda entry: -entry[1])[: self.width])
            if not _alike(confidences, self._published.get(node, None if node == ROOT else {})):
                self._published[node] = confidences
                self.target.replace_proposals(self._name, node, confidences)
            for token, child in self.target.children[node].items():
                if (*path, token) in mass or child in self._published:
                    target_nodes[*path, token] = child
                    paths.append((*path, token))

        for own, probability in zip(self._nodes, probabilities, strict=True):
            if own.path is not None and not own.expanded:
                known = own.path
                while known not in target_nodes:
                    known = known[:-1]
                own.target_node = target_nodes[known]
                own.share = probability / mass[known] if mass.get(known) else 0.0

    def _masses(self) -> tuple[list[float], dict[_TargetPath, float]]:
        """The probability of each node's whole path, and the mass of each target path."""
        nodes, probabilities, own = self._nodes, [1.0], [1.0]
        for node, parent in zip(nodes[1:], self.parents[1:], strict=True):
            if node.probability is None:
                probability = _UNLIKELY * probabilities[parent]
            else:
                probability = node.probability * probabilities[parent]
                own[parent] -= probability
            probabilities.append(probability)
            own.append(probability)
        mass: dict[_TargetPath, float] = {}
        for node, amount in zip(nodes, own, strict=True):
            if (node.probability is not None or node.expanded) and (path := self._path(node)) is not None:
                amount = amount if amount > 0 else 0.0
                for length in range(len(path) + 1):
                    mass[path[:length]] = mass.get(path[:length], 0.0) + amount
        return probabilities, mass


def _context(bridge: Bridge, target_ids: list[int]) -> bytes:
    """The target's last two tokens, which decide how what follows is cut, or more to start at a whole character."""
    text = b""
    for count, token in enumerate(reversed(target_ids[-6:]), 1):
        if token in bridge.target.markers:
            break
        text = bridge.target.piece(token) + text
        if count >= 2 and text[:1] and text[0] & 0xC0 != 0x80:
            break
    return text


def _alike(new: Mapping[int, float], old: Mapping[int, float] | None) -> bool:
    if old is None or new.keys() != old.keys():
        return False
    return new == old or all(abs(new[token] - old[token]) < 1e-3 for token in new)
