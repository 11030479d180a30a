"""Drafts from what the caller expects the answer to be, such as the file that is being edited."""

from collections.abc import Sequence

import numpy as np

from tokenleap.drafters.protocol import ROOT, Drafter, DraftPasses, DraftTree

_MAX_MATCH = 16
_START = -1  # This token stands before the prediction and before the answer, so that their beginnings match.


class PredictionDrafter(Drafter):
    """Each request has its own. Where the answer departs from the prediction, it looks for the place to rejoin."""

    name = "prediction"

    def __init__(self, predicted: Sequence[int], num_prompt_tokens: int) -> None:
        self._predicted = np.array([_START] * _MAX_MATCH + list(predicted), np.int32)
        self._num_prompt_tokens = num_prompt_tokens
        self._place = 0  # The answer has surely come this far in the prediction.

    def propose(self, trees: Sequence[DraftTree], states: Sequence[object]) -> DraftPasses:
        (tree,) = trees
        recent = tree.token_ids[max(self._num_prompt_tokens, len(tree.token_ids) - _MAX_MATCH) :]
        length, place = self._align([_START] * (_MAX_MATCH - len(recent)) + recent)
        node: int | None = ROOT
        for depth, token in enumerate(self._predicted[place : place + tree.size].tolist()):
            if node is None:
                break
            node = tree.add_proposal(self.name, node, token, 1 - 0.7 / (length + depth))
        yield from ()

    def _align(self, recent: list[int]) -> tuple[int, int]:
        """The length of the longest ending of `recent` in the prediction, and where the prediction goes on from it."""
        predicted = self._predicted
        ends = np.flatnonzero(predicted == recent[-1])
        if not len(ends):
            return 0, len(predicted)
        length = 1
        while length < len(recent) and len(longer := ends[predicted[ends - length] == recent[-1 - length]]):
            ends, length = longer, length + 1
        ahead = ends[ends >= self._place]
        place = int(ahead[0] if len(ahead) else ends[-1]) + 1
        if length >= 4:
            self._place = place
        return length, place
