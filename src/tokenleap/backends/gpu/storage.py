"""The memory behind caches. Kernels find it by the addresses in the row table, so allocating changes no graph."""

from collections.abc import Iterator, Sequence
from io import BufferedIOBase

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from tokenleap.backends.blocks import BLOCK_SLOTS, Bytes, SeparateBlocks, blocks_for
from tokenleap.backends.cache_specs import BlockSpecs, HistorySpec, RowsSpec
from tokenleap.backends.gpu.cache_map import CacheMap, slot_width
from tokenleap.backends.gpu.kernels import attention, recurrent
from tokenleap.backends.gpu.launches import Launch
from tokenleap.backends.gpu.row_table import Addresses, path_table
from tokenleap.backends.gpu.stream import DeviceArray, Stream
from tokenleap.backends.pytorch.block_store import allocating, from_bytes, to_bytes
from tokenleap.errors import OptionError


class AddressTable:
    def __init__(self) -> None:
        self._addresses: list[int] = []

    def __setitem__(self, index: int, memory: Tensor) -> None:
        self._addresses += [0] * (index + 1 - len(self._addresses))
        self._addresses[index] = memory.data_ptr()

    def __delitem__(self, index: int) -> None:
        self._addresses[index] = 0

    def first(self, count: int) -> list[int]:
        """Where there is no block, no kernel reads."""
        return self._addresses[:count] + [0] * (count - len(self._addresses))

    def locate(self, slot: int) -> tuple[int, int]:
        return self._addresses[slot // BLOCK_SLOTS], slot % BLOCK_SLOTS


class GpuBlockStore(SeparateBlocks[Tensor]):
    """A block holds its layers one after another, each as [BLOCK_SLOTS, width]."""

    def __init__(self, specs: BlockSpecs, stream: Stream) -> None:
        if isinstance(specs, RowsSpec):
            self._widths, self._dtype = [specs.width], torch.float32
        elif any(spec.quantized for spec in specs):
            raise OptionError("kv_quant needs the device cpu; the GPU backend has no 8-bit cache")
        else:
            self._widths, self._dtype = [slot_width(spec) for spec in specs], torch.float16
        super().__init__(BLOCK_SLOTS * sum(self._widths) * self._dtype.itemsize)
        self._stream = stream

    def _allocate(self) -> Tensor:
        with allocating():
            return self._stream.device.zeros(BLOCK_SLOTS * sum(self._widths), self._dtype)

    def trim(self) -> None:
        self._stream.flush()
        super().trim()

    def new_table(self) -> AddressTable:
        return AddressTable()

    def copy(self, source: Tensor, target: Tensor, slots: int) -> None:
        self._stream.flush()
        target.copy_(source)

    def read(self, memory: Tensor, slots: int) -> Bytes:
        self._stream.flush()
        return to_bytes(torch.cat(list(self._layers(memory, slots))))

    def write(self, memory: Tensor, slots: int, file: BufferedIOBase) -> None:
        self._stream.flush()
        for layer in self._layers(memory, slots):
            layer.copy_(from_bytes(np.frombuffer(file.read(layer.nbytes), np.uint8), layer))

    def rows(self, memory: Tensor) -> DeviceArray:
        return DeviceArray(self._stream, memory.view(BLOCK_SLOTS, -1))

    def _layers(self, memory: Tensor, slots: int) -> Iterator[Tensor]:
        for layer, width in zip(
            memory.split([BLOCK_SLOTS * width for width in self._widths]), self._widths, strict=True
        ):
            yield layer[: slots * width]


class GpuStorage:
    """Notes of pending nodes take megabytes each in a large model, so they are allocated for a pass, until `keep`."""

    def __init__(self, stream: Stream, cache_map: CacheMap, tables: Sequence[AddressTable]) -> None:
        self.map, self._stream, self._tables = cache_map, stream, tables
        self._state = stream.device.zeros(cache_map.state, torch.float32)
        self._notes = self._no_notes = stream.device.zeros(0, torch.float32)

    def addresses(self, length: int, num_pending: int) -> Addresses:
        """May raise MemoryError."""
        if len(self._notes) < num_pending * self.map.notes:
            if len(self._notes):
                self._stream.flush()
            with allocating():
                notes = self._state.new_empty(cdiv(num_pending, 16) * 16 * self.map.notes)
            notes[: len(self._notes)], self._notes = self._notes, notes
        tables = [table.first(blocks_for(length + num_pending)) for table in self._tables]
        return Addresses(tables, self._state.data_ptr(), self._notes.data_ptr())

    def keep(self, length: int, path: Sequence[int]) -> None:
        launches = self.commit_launches(length, path) if path else []
        if launches or len(self._notes):
            self._stream.flush()
            with self._stream.device.launching():
                for launch in launches:
                    launch.bind(self._state)()
            self._notes = self._no_notes

    def commit_launches(self, length: int, path: Sequence[int]) -> list[Launch]:
        device, launches = self._stream.device, []
        if moves := [(length + node, length + index) for index, node in enumerate(path) if node != index]:
            for table, layers in zip(self._tables, self.map.table_layers, strict=True):
                words = device.upload([[*table.locate(old), *table.locate(new)] for old, new in moves], torch.int64)
                grid = len(layers), cdiv(self.map.widest, 1024)
                launches.append(Launch(attention.move_slots, grid, (words, layers, len(moves))))
        if self.map.state:
            row = device.upload(path_table(path, self.addresses(0, 0)), torch.int64)
            for spec, places in self.map.recurrent_places.items():
                if isinstance(spec, HistorySpec):
                    grid, sizes = (len(places), cdiv(spec.width, 256)), (spec.width, spec.kept, self.map.notes)
                    launches.append(Launch(recurrent.commit_history, grid, (row, places, *sizes)))
                else:
                    shape, unused = self.map.delta_shape(spec), self._state
                    arguments = unused, unused, row, places, 1, 0, 1, shape
                    launches.append(Launch(recurrent.walk_delta, shape.grid(len(places)), arguments))
        return launches

    def state(self) -> list[Tensor]:
        return [self._state] if self.map.state else []

    def save(self) -> list[Tensor]:
        with allocating():
            return [view.clone() for view in self.state()]

    def read(self, saved: Sequence[Tensor]) -> list[Bytes]:
        return [to_bytes(tensor) for tensor in saved]

    def restore(self, saved: Sequence[Tensor | Bytes] | None) -> None:
        self._stream.flush()
        if saved:
            self._state.copy_(saved[0] if isinstance(saved[0], Tensor) else from_bytes(saved[0], self._state))
        else:
            self._state.zero_()
