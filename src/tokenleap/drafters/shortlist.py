"""Cuts a small model's head, which is a large part of its pass, to the tokens that the text is likely to go on with."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.interface import Floats
from tokenleap.drafters.protocol import TokenTree
from tokenleap.models.loading import Model

_RUN = 16  # Tokens are kept or cut in runs of this many.
_MIN_COMMON = 16384
_RECENT = 1024  # Only this many of a text's last tokens are looked at.
_MAX_UNCOMMON = 0.2


class Shortlist:
    """Tokenizers number common tokens first, so it keeps the first third, the added tokens and those of the text."""

    def __init__(self, model: Model) -> None:
        self._size = size = model.network.vocab_size
        self._first_rare = max(size // 3, _MIN_COMMON)
        self._common = array("f", [0 if start < self._first_rare else -math.inf for start in range(0, size, _RUN)])
        for token in model.tokenizer.core.get_added_tokens_decoder():
            if token < size:
                self._common[token // _RUN] = 0

    def masks(self, trees: Sequence[TokenTree]) -> tuple[Floats, dict[TokenTree, NDArray[np.intp]]]:
        """One mask for all the trees, for `Ops.linear_where`, and for each tree the tokens that only others need."""
        own = [self._mask(tree) for tree in trees]
        if len(trees) == 1:
            return own[0], {}
        union, not_own = np.maximum.reduce(own), {}
        for tree, mask in zip(trees, own, strict=True):
            if len(runs := np.flatnonzero(mask < union)):
                not_own[tree] = np.minimum(runs[:, None] * _RUN + np.arange(_RUN), self._size - 1).ravel()
        return union, not_own

    def _mask(self, tree: TokenTree) -> Floats:
        """Text that is mostly in another language than the tokenizer's gets the whole head."""
        common, first_rare, last = self._common, self._first_rare, len(self._common) - 1
        mask = common[:]  # Between two passes, numpy's calls would take several times as long.
        recent = tree.token_ids[-_RECENT:] + tree.tokens
        rare = [run for token in recent if token >= first_rare and common[run := min(token // _RUN, last)]]
        if len(rare) > _MAX_UNCOMMON * len(recent):
            return np.zeros((1, len(mask)), np.float32)
        for run in rare:
            mask[run] = 0
        return np.ndarray((1, len(mask)), np.float32, mask)
