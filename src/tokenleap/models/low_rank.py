"""Runs adapters beside a network's own matrices: y = W x + B (A x).

Merging them into W would round most of a small adapter away as soon as W is quantised.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from tokenleap.backends.interface import Matrix, Ops, Tensor, Vector


class LowRank(NamedTuple):
    down: Matrix  # [rank, inputs], or for an embedding a table [tokens, rank]
    up: Matrix  # [outputs, rank]


@dataclass(frozen=True)
class Updates:
    """What adapters add, by the matrix that they add to. A tied embedding and head are one matrix with two uses."""

    of_products: dict[Matrix, list[LowRank]] = field(default_factory=dict)
    of_lookups: dict[Matrix, list[LowRank]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.of_products or self.of_lookups)

    def around(self, ops: Ops) -> Ops:
        """Operations that include the updates, so that no layer has to know of adapters."""
        return cast(Ops, _AdaptedOps(ops, self)) if self else ops


class _AdaptedOps:
    def __init__(self, ops: Ops, updates: Updates) -> None:
        self._ops, self._updates = ops, updates

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        ops, out = self._ops, self._ops.embed(table, ids)
        for down, up in self._updates.of_lookups.get(table, ()):
            out = ops.add(out, ops.linear(ops.embed(down, ids), up))
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None) -> Tensor:
        return self._added(self._ops.linear(x, weight, bias), x, self._updates.of_products.get(weight, ()))

    def _added(self, out: Tensor, x: Tensor, updates: Sequence[LowRank]) -> Tensor:
        ops = self._ops
        for down, up in updates:
            out = ops.add(out, ops.linear(ops.linear(x, down), up))
        return out
