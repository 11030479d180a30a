"""One vector from a text's hidden states, as sentence-transformers defines each mode.

Sums run down the rows of one text in order, so no bit depends on the other texts or on the processor.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.interface import Floats


def _total(rows: Floats | NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(rows.sum(0, np.float64))


def _weighted_mean(rows: Floats, first: int) -> NDArray[np.float64]:
    weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float64)
    return np.asarray(_total(rows * weights[:, None]) / weights.sum())


# Each function gets the pooled rows, and the position of the first of them.
_MODES: dict[str, Callable[[Floats, int], NDArray[np.floating]]] = {
    "cls": lambda rows, first: rows[0],
    "lasttoken": lambda rows, first: rows[-1],
    "max": lambda rows, first: rows.max(0),
    "mean": lambda rows, first: _total(rows) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, first: _total(rows) / np.sqrt(len(rows)),
    "weightedmean": _weighted_mean,
}


def pooled(states: Floats, first: int, modes: Sequence[str]) -> NDArray[np.floating]:
    """[tokens, hidden] -> [len(modes) * hidden]. The rows before `first` are left out."""
    return np.concatenate([_MODES[mode](states[first:], first) for mode in modes])


def unit_length(vectors: Floats) -> Floats:
    """A vector of zeros stays so."""
    wide = vectors.astype(np.float64)
    lengths = np.sqrt((wide * wide).sum(1, keepdims=True))
    return np.asarray(wide / np.maximum(lengths, 1e-12), np.float32)
