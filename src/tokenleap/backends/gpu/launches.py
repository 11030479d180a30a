"""Kernel launches whose buffers have no address yet, and how those buffers share one arena."""

from bisect import insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

_ALIGNMENT = 256


@dataclass(eq=False)
class Buffer:
    nbytes: int
    offset: int = 0  # in the arena, once it is placed


@dataclass(frozen=True)
class Pointer:
    """Into a buffer. As with a tensor, `pointer[n:]` is n elements further on."""

    buffer: Buffer
    dtype: torch.dtype
    start: int = 0  # in bytes

    def __getitem__(self, rest: slice) -> "Pointer":
        return replace(self, start=self.start + rest.start * self.dtype.itemsize)

    def within(self, arena: Tensor) -> Tensor:
        return arena[self.buffer.offset + self.start : self.buffer.offset + self.buffer.nbytes].view(self.dtype)


Memory: TypeAlias = Pointer | Tensor


def new_buffer(count: int, dtype: torch.dtype = torch.float32) -> Pointer:
    return Pointer(Buffer(-(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT), dtype)


@dataclass(frozen=True)
class Strides:
    """x[r, c] is the sum, over p < parts, of the element at r * row + p * part + c // repeat."""

    row: int
    parts: int = 1
    part: int = 0
    repeat: int = 1


class Packed(NamedTuple):
    """Rows as products take them. See `kernels.rowwise.pack`."""

    halves: Pointer
    scales: Pointer


@dataclass(eq=False)
class View:
    """Where a value lies. Integers have a width of 1."""

    memory: Memory
    rows: int
    width: int
    strides: Strides
    packed: Packed | None = None

    @property
    def is_dense(self) -> bool:
        return self.strides == Strides(self.width)

    def columns(self, start: int, stop: int) -> "View":
        return View(self.memory[start:], self.rows, stop - start, self.strides)

    def some_rows(self, start: int, count: int) -> "View":
        return View(self.memory[start * self.strides.row :], count, self.width, self.strides)

    def parts_within(self, arena: Tensor) -> Tensor:
        """[parts, rows, width]"""
        strides = self.strides
        return bound(self.memory, arena).as_strided(
            (strides.parts, self.rows, self.width), (strides.part, strides.row, 1)
        )


def operand(view: View | None) -> tuple[Memory | None, Strides | None]:
    """The two arguments by which a kernel takes a value."""
    return (view.memory, view.strides) if view else (None, None)


def bound(memory: Memory, arena: Tensor) -> Tensor:
    return memory.within(arena) if isinstance(memory, Pointer) else memory


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, int] = field(default_factory=dict)

    @property
    def buffers(self) -> list[Buffer]:
        return [argument.buffer for argument in self.arguments if isinstance(argument, Pointer)]

    def bind(self, arena: Tensor) -> partial[None]:
        """With fusion, the compiler could round a product and a sum once in some rows and twice in others."""
        arguments = [each.within(arena) if isinstance(each, Pointer) else each for each in self.arguments]
        options = {"num_warps": 4, "enable_fp_fusion": False} | self.options
        return partial(self.kernel.run, *arguments, grid=self.grid, warmup=False, **options)


def place(launches: Sequence[Launch], lasting: Iterable[Buffer]) -> int:
    """Gives each buffer the first gap that is free from its first launch to its last. Returns the arena's size."""
    uses = [list(dict.fromkeys(lasting)), *(launch.buffers for launch in launches)]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    last_use |= dict.fromkeys(uses[0], len(uses))
    live: list[Buffer] = []  # by offset
    size = 0
    for index, buffers in enumerate(uses):
        live = [buffer for buffer in live if last_use[buffer] >= index]
        for buffer in buffers:
            if buffer not in live:
                buffer.offset = 0
                for other in live:
                    if other.offset - buffer.offset >= buffer.nbytes:
                        break
                    buffer.offset = max(buffer.offset, other.offset + other.nbytes)
                insort(live, buffer, key=lambda each: each.offset)
                size = max(size, buffer.offset + buffer.nbytes)
    return size
