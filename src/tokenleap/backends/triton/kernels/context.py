"""Reads the table of rows that `gpu/row_table.py` describes."""

import triton
import triton.language as tl

from tokenleap.backends.gpu.row_table import ROW_WORDS, Row
from tokenleap.backends.triton.kernels import inline

_ROW_WORDS = tl.constexpr(ROW_WORDS)


@triton.constexpr_function
def _place(name: str) -> int:
    return int(getattr(Row(*range(ROW_WORDS, 2 * ROW_WORDS)), name))


@inline
def field(table: tl.tensor, row: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(table + row * _ROW_WORDS + _place(NAME)).to(tl.int32)


@inline
def floats_at(table: tl.tensor, row: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(table + row * _ROW_WORDS + _place(NAME)).to(tl.pointer_type(tl.float32))


@inline
def slots_of(table: tl.tensor, row: tl.tensor, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The slots that hold the given positions of a row's path."""
    beyond = positions - field(table, row, "direct")
    listed = tl.load(table + field(table, row, "tail") + beyond, wanted & (beyond >= 0), other=0)
    return tl.where(beyond >= 0, listed.to(tl.int32), positions)


@inline
def cache_rows(
    table: tl.tensor, row: tl.tensor, slots: tl.tensor, wanted: tl.tensor, place: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Pointers to a layer's slots. `place` points to the layer's start in a block, and the number of its table."""
    first = field(table, row, "tables") + tl.load(place + 1) * field(table, row, "num_blocks")
    addresses = tl.load(table + first + slots // 256, wanted, other=0)
    pointers = (addresses + 2 * (tl.load(place) * 256 + slots % 256 * WIDTH)).to(tl.pointer_type(tl.float16))
    if WIDTH % 8 == 0 and len(slots.shape) == 1:
        pointers = tl.multiple_of(pointers, 16)  # Without this hint, attention would load two bytes at a time.
    return pointers
