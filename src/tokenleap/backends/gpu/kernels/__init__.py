"""The Triton kernels. Only `rows`, and the first axis of a grid, may depend on the number of rows in a pass.

A kernel takes each value as two arguments: a pointer `x`, and its `Strides`, `X`. An absent one is None in both.
"""

from collections.abc import Callable
from typing import Any

import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)


def inline(function: Callable[..., Any]) -> Any:
    """For a function that kernels call. The interpreter calls a plain one many times faster than one of its own."""
    return function if INTERPRETED else triton.jit(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Triton would compile other code for one row, and for multiples of 16. One binary must serve every pass."""
    return triton.jit(function, do_not_specialize=["rows"])
