"""Keeps the few large channels of BERT's hidden states out of quantised products.

One such channel coarsens the other 31 in its group, and multiplies its own weights' rounding error. They are largest
in the first token, which every other attends to. So they get a small product of their own in floating point, which
more than halves the error of a vector.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenleap.backends.conversions import some_columns
from tokenleap.backends.interface import Floats, Ops, Tensor, Weights
from tokenleap.models.parameters import Parameters

_COUNT = 8


class SplitRows(NamedTuple):
    whole: Tensor
    ordinary: Tensor  # The large channels are zero here.
    large: Tensor


class LargeChannels:
    """They are the channels that some layer norm scales up the most, so no sample of text is needed to find them."""

    def __init__(self, norm_weights: Sequence[Floats], weights: Weights) -> None:
        sizes = np.abs(np.stack(norm_weights))
        relative = sizes / np.maximum(np.median(sizes, 1, keepdims=True), 1e-9)
        self.indices = tuple(sorted(np.argsort(-relative.max(0), kind="stable")[:_COUNT].tolist()))
        self._sources = weights.vector(np.array(self.indices, np.float32))
        self._mask = weights.vector(np.isin(np.arange(sizes.shape[1]), self.indices, invert=True).astype(np.float32))

    def split(self, ops: Ops, x: Tensor) -> SplitRows:
        return SplitRows(x, ops.multiply(x, ops.constant(self._mask)), ops.pick_columns(x, self._sources))


class SplitLinear:
    """Like `Linear`, in two products if the matrix is quantised."""

    def __init__(self, params: Parameters, outputs: int, inputs: int, channels: LargeChannels) -> None:
        self.weight = params.matrix("weight", outputs, inputs)
        self.bias = params.vector("bias", outputs) if "bias" in params else None
        self.of_large = None
        if self.weight.nbytes < 2 * outputs * inputs:
            columns = some_columns(params.take("weight", outputs, inputs), channels.indices)
            self.of_large = params.adopt(columns, "exact")

    def __call__(self, ops: Ops, x: SplitRows) -> Tensor:
        if self.of_large is None:
            return ops.linear(x.whole, self.weight, self.bias)
        return ops.add(ops.linear(x.ordinary, self.weight), ops.linear(x.large, self.of_large, self.bias))
