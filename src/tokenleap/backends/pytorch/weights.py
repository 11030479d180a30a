"""Brings a checkpoint's tensors to a torch device. Quantised ones are dequantised."""

import gc
from dataclasses import dataclass, field

import numpy as np
import torch

from tokenleap.backends.cpu.machine import system_memory
from tokenleap.backends.interface import Floats, Role
from tokenleap.backends.stored import FLOAT_FORMATS, StoredTensor
from tokenleap.errors import CheckpointError
from tokenleap.reporting import format_bytes, log, progress

_VALUES_AT_ONCE = 1 << 24


def available_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return system_memory().total
    gc.collect()  # A model that was just dropped, as after a failed check, may still hold its weights.
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@dataclass(eq=False)
class TorchMatrix:
    source: StoredTensor
    dtype: torch.dtype
    values: torch.Tensor = field(init=False)

    @property
    def nbytes(self) -> int:
        return self.source.num_rows * self.source.shape[-1] * self.dtype.itemsize


class TorchWeights:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._matrices: list[TorchMatrix] = []

    def vector(self, values: Floats) -> torch.Tensor:
        return torch.tensor(np.asarray(values, np.float32).reshape(-1), device=self._device)

    def matrix(self, tensor: StoredTensor, role: Role) -> TorchMatrix:
        self._matrices.append(TorchMatrix(tensor, torch.float32 if role == "exact" else self._dtype))
        return self._matrices[-1]

    def finish(self, label: str) -> None:
        size = sum(matrix.nbytes for matrix in self._matrices)
        if any(matrix.source.format not in FLOAT_FORMATS for matrix in self._matrices):
            kind = str(self._dtype).removeprefix("torch.")
            log.warning(
                "%s is quantised; on %s it is widened to %s, which takes %s",
                label,
                self._device,
                kind,
                format_bytes(size),
            )
        available = available_bytes(self._device)
        if size > available:
            raise CheckpointError(
                f"{label} needs {format_bytes(size)} on {self._device}, which has {format_bytes(available)}; "
                "use device cpu"
            )
        with progress(f"loading {label}", size) as advance:
            for matrix in self._matrices:
                rows, width = matrix.source.num_rows, matrix.source.shape[-1]
                matrix.values = torch.empty(rows, width, dtype=matrix.dtype, device=self._device)
                for start in range(0, rows, step := max(_VALUES_AT_ONCE // width, 1)):
                    stop = min(start + step, rows)
                    matrix.values[start:stop] = torch.from_numpy(matrix.source.read_floats(start, stop))
                advance(matrix.nbytes)
