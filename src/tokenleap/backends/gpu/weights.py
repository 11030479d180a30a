"""Brings a checkpoint's matrices to the device, still quantised, in the tiles of `formats.py`."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tokenleap.backends.blocks import Bytes
from tokenleap.backends.cpu import _native
from tokenleap.backends.cpu.machine import new_executor
from tokenleap.backends.cpu.weights import file_rows, held_format, warn_of_widening
from tokenleap.backends.gpu.device import Device
from tokenleap.backends.gpu.formats import FORMATS, TILE_INPUTS, TILE_OUTPUTS, Layout, repack
from tokenleap.backends.interface import Floats, Precision, Role
from tokenleap.backends.pytorch.weights import available_bytes
from tokenleap.backends.stored import FLOAT_FORMATS, StoredTensor
from tokenleap.errors import CheckpointError
from tokenleap.reporting import format_bytes, progress

_WORKING_BYTES = 1 << 30  # for the passes' buffers and the first blocks of the cache
_VALUES_AT_ONCE = 1 << 23


@dataclass(eq=False)
class GpuMatrix:
    source: StoredTensor
    format: str
    start: int  # among the words of all matrices that were loaded with it
    all_words: Tensor = field(init=False)

    @property
    def layout(self) -> Layout:
        return FORMATS[self.format].layout

    @property
    def outputs(self) -> int:
        return self.source.num_rows

    @property
    def inputs(self) -> int:
        return self.source.shape[-1]

    @property
    def output_tiles(self) -> int:
        return -(-self.outputs // TILE_OUTPUTS)

    @property
    def input_tiles(self) -> int:
        return -(-self.inputs // TILE_INPUTS)

    @property
    def nbytes(self) -> int:
        return 4 * self.output_tiles * self.input_tiles * self.layout.tile_words

    @property
    def words(self) -> Tensor:
        """Its own, and those of the matrices after it."""
        return self.all_words[self.start :]

    def follows(self, other: "GpuMatrix") -> bool:
        """Whether its tiles go on from the other's, as if both were one matrix."""
        adjacent = self.all_words is other.all_words and self.start == other.start + other.nbytes // 4
        return adjacent and (self.layout, self.inputs) == (other.layout, other.inputs)

    def file_rows(self, executor: _native.Executor, start: int, stop: int) -> Bytes:
        """As a GGUF file of its format would hold them, [rows, bytes]."""
        if self.format == "F16":
            return self.source.read_floats(start, stop).astype(np.float16).view(np.uint8)
        return file_rows(executor, self.source, self.format, start, stop).reshape(stop - start, -1)


class GpuWeights:
    """All of a network's matrices in one allocation, in the order in which they were asked for."""

    def __init__(self, device: Device, precision: Precision) -> None:
        self._device, self._precision = device, precision
        self._matrices: list[GpuMatrix] = []
        self._num_words = 0

    def vector(self, values: Floats) -> Tensor:
        return self._device.upload(np.reshape(values, -1), torch.float32)

    def matrix(self, tensor: StoredTensor, role: Role) -> GpuMatrix:
        format = held_format(tensor, role, self._precision, FORMATS)
        self._matrices.append(GpuMatrix(tensor, "F16" if format in FLOAT_FORMATS else format, self._num_words))
        self._num_words += self._matrices[-1].nbytes // 4
        return self._matrices[-1]

    def finish(self, label: str) -> None:
        warn_of_widening(label, [matrix.source for matrix in self._matrices], FORMATS)
        size, available = 4 * self._num_words, available_bytes(self._device.torch_device)
        if size + _WORKING_BYTES > available:
            raise CheckpointError(
                f"{label} needs {format_bytes(size)} for its weights and {format_bytes(_WORKING_BYTES)} to run, and "
                f"{self._device.torch_device} has {format_bytes(available)} free; use a smaller quantisation, or "
                "device cpu"
            )
        self.allocate()
        executor, _ = new_executor()
        with progress(f"loading {label}", size) as advance:
            for matrix in self._matrices:
                rest, step = matrix.words, max(_VALUES_AT_ONCE // matrix.inputs // TILE_OUTPUTS, 1) * TILE_OUTPUTS
                for start in range(0, matrix.outputs, step):
                    rows = torch.from_numpy(matrix.file_rows(executor, start, min(start + step, matrix.outputs)))
                    words = repack(rows.to(rest.device), matrix.format, matrix.inputs, self._device.hopper)
                    rest[: len(words)], rest = words, rest[len(words) :]
                    advance(words.nbytes)

    def allocate(self) -> None:
        """Gives the matrices their memory, and writes none of it."""
        words = torch.empty(self._num_words, dtype=torch.int32, device=self._device.torch_device)
        for matrix in self._matrices:
            matrix.all_words = words
