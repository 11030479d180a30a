"""Powers and logarithms for a model's constants, in decimal arithmetic, which gives the same bits on every machine."""

from collections.abc import Iterable
from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

_CONTEXT = Context(prec=24, traps=[])


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal(x)))


def powers(base: float, exponents: Iterable[float]) -> NDArray[np.float64]:
    scale = _CONTEXT.ln(Decimal(base))
    return np.array([float(_CONTEXT.exp(_CONTEXT.multiply(scale, Decimal(float(x))))) for x in exponents])


def exps(values: Iterable[float]) -> NDArray[np.float64]:
    return np.array([float(_CONTEXT.exp(Decimal(float(x)))) for x in values])
