"""Blocks in one tensor for each layer, so that a block table is only integers, and can be a graph's input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedIOBase
from itertools import count

import numpy as np
import torch
from torch import Tensor

from tokenleap.backends.blocks import BLOCK_SLOTS, Bytes
from tokenleap.backends.cache_specs import BlockSpecs, RowsSpec
from tokenleap.backends.cpu.machine import check_room
from tokenleap.errors import OptionError, first_line

_serials = count()


@dataclass(eq=False)
class Position:
    """A block's index in the tensors. `trim` changes it."""

    index: int


class TorchBlockStore:
    """`layers` has keys and values, [2 or 1, heads, blocks, BLOCK_SLOTS, head_dim]. Rows have that form too.

    Growing and trimming replace the tensors, one at a time, and call `on_move`.
    """

    def __init__(
        self, specs: BlockSpecs, device: torch.device, dtype: torch.dtype, on_move: Callable[[], None]
    ) -> None:
        if isinstance(specs, RowsSpec):
            shapes, dtype = [(1, 1, 0, BLOCK_SLOTS, specs.width)], torch.float32
        elif any(spec.quantized for spec in specs):
            raise OptionError("kv_quant needs the device cpu; the torch backend has no 8-bit cache")
        else:
            shapes = [(spec.vectors, spec.heads, 0, BLOCK_SLOTS, spec.head_dim) for spec in specs]
            dtype = torch.float16 if device.type == "cpu" else dtype  # The native backend's cache is float16 too.
        self.layers = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
        self.block_bytes = (
            sum(kinds * heads * slots * width for kinds, heads, _, slots, width in shapes) * dtype.itemsize
        )
        self.serial = next(_serials)  # The serial names this store in a graph's key, without keeping it alive.
        self._device, self._on_move = device, on_move
        self._taken: set[Position] = set()
        self._spare: list[int] = []

    @property
    def allocated(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    @property
    def num_spare(self) -> int:
        return len(self._spare)

    def grow(self, room: float) -> None:
        """By a quarter if there is room, so that all the copying costs a few times the final size."""
        held = len(self._taken) + len(self._spare)
        added = max(int(min(held // 4, room / self.block_bytes)), 1)
        if self._device.type == "cpu":
            check_room(added * self.block_bytes)
        try:
            self._resize(held + added)
        except MemoryError:
            with suppress(MemoryError):
                self._resize(held)
            raise
        self._spare += range(held, held + added)

    def trim(self) -> None:
        if not self._spare:
            return
        held = len(self._taken)
        holes = [index for index in self._spare if index < held]
        for position in self._taken:
            if position.index >= held:
                self.copy(position, hole := Position(holes.pop()), BLOCK_SLOTS)
                position.index = hole.index
        self._spare = []
        # There may be no room even for a smaller copy of one layer. `allocated` stays true in that case.
        with suppress(MemoryError):
            self._resize(held)

    def take(self) -> Position:
        self._taken.add(position := Position(self._spare.pop()))
        return position

    def give_back(self, memory: Position) -> None:
        self._taken.remove(memory)
        self._spare.append(memory.index)

    def new_table(self) -> dict[int, Position]:
        return {}

    def copy(self, source: Position, target: Position, slots: int) -> None:
        for old, new in zip(self._views(source, slots), self._views(target, slots), strict=True):
            new.copy_(old)

    def read(self, memory: Position, slots: int) -> Bytes:
        return to_bytes(torch.cat([view.cpu().flatten() for view in self._views(memory, slots)]))

    def write(self, memory: Position, slots: int, file: BufferedIOBase) -> None:
        for view in self._views(memory, slots):
            view.copy_(from_bytes(np.frombuffer(file.read(view.nbytes), np.uint8), view))

    def rows(self, memory: Position) -> Tensor:
        return self.layers[0][0, 0, memory.index]

    def _views(self, memory: Position, slots: int) -> list[Tensor]:
        return [layer[:, :, memory.index, :slots] for layer in self.layers]

    def _resize(self, blocks: int) -> None:
        self._on_move()
        with allocating():
            for index, old in enumerate(self.layers):
                if old.shape[2] != blocks:
                    new = old.new_zeros((*old.shape[:2], blocks, *old.shape[3:]))
                    new[:, :, : old.shape[2]] = old[:, :, :blocks]
                    self.layers[index] = new


@contextmanager
def allocating() -> Iterator[None]:
    """Turns torch's ways of saying that memory has run out into MemoryError. Only CUDA's has a class of its own."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(
            s in str(error) for s in ("out of memory", "allocate memory")
        ):
            raise MemoryError(first_line(error)) from None
        raise


def to_bytes(tensor: Tensor) -> Bytes:
    return tensor.cpu().flatten().view(torch.uint8).numpy()


def from_bytes(data: Bytes, like: Tensor) -> Tensor:
    return torch.frombuffer(bytearray(data.data), dtype=like.dtype).view(like.shape) if data.size else like
