"""Cuts a small model's head, which is a large part of its pass, to the tokens that the text is likely to go on with."""

from collections.abc import Sequence

import numpy as np

from tokenleap.backends.interface import Floats
from tokenleap.drafters.protocol import TokenTree
from tokenleap.models.loading import Model

_RUN = 16  # tokens that are kept or cut together
_MIN_COMMON = 16384
_RECENT = 1024  # tokens of each text that are looked at
_MAX_UNCOMMON = 0.2


class Shortlist:
    """Tokenizers number common tokens first, so it keeps the first third, the added tokens and those of the text."""

    def __init__(self, model: Model) -> None:
        size = model.network.vocab_size
        self._num_runs = -(-size // _RUN)
        self._common = np.arange(self._num_runs) * _RUN < max(size // 3, _MIN_COMMON)
        added = model.tokenizer.core.get_added_tokens_decoder()
        self._common[[token // _RUN for token in added if token < size]] = True

    def mask(self, trees: Sequence[TokenTree]) -> Floats:
        """For `Ops.linear_where`. Text that is mostly in another language than the tokenizer's gets the whole head."""
        kept = self._common.copy()
        for tree in trees:
            runs = np.minimum(np.array(tree.token_ids[-_RECENT:] + tree.tokens) // _RUN, self._num_runs - 1)
            kept[runs] = True
            kept |= 1 - self._common[runs].mean() > _MAX_UNCOMMON
        return np.where(kept, np.float32(0), np.float32(-np.inf))[None]
