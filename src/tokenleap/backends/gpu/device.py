"""A CUDA GPU, or Triton's interpreter standing in for one."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_lock = threading.RLock()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The interpreter keeps a kernel's state in globals, and a capture must see no other work.

    So other threads wait, and so does the garbage collector: an engine that it frees would run its queued passes.
    """
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    hopper: bool = False  # its tensor cores take their inputs in another order
    rows_at_once: int = 1  # for one program of a kernel in which a row reads only itself
    lanes: int = 16  # attention's programs for one key head

    @classmethod
    def cuda(cls, device: torch.device) -> "Device":
        return cls(device, hopper=torch.cuda.get_device_capability(device)[0] == 9)

    @classmethod
    def interpreter(cls) -> "Device":
        """It runs one program at a time, slowly, so it gets few and large ones."""
        return cls(torch.device("cpu"), rows_at_once=16, lanes=2)

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(count, dtype=dtype, device=self.torch_device)

    def upload(self, values: Sequence[Any] | NDArray[Any], dtype: torch.dtype) -> Tensor:
        """Does not wait for the device's earlier work."""
        return torch.tensor(values, dtype=dtype).to(self.torch_device, non_blocking=True)

    def staging(self, count: int, dtype: torch.dtype) -> Tensor:
        """Host memory that a graph can copy from and to."""
        return torch.zeros(count, dtype=dtype, pin_memory=self.is_cuda)

    @contextmanager
    def launching(self) -> Iterator[None]:
        if self.is_cuda:
            with torch.cuda.device(self.torch_device):
                yield
        else:
            with _undisturbed(), np.errstate(all="ignore"):  # masked lanes compute on anything
                yield

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.current_stream(self.torch_device).synchronize()

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Returns what repeats the launches in one call. They must have run before, and must allocate nothing."""
        if not self.is_cuda:
            return launch
        graph = torch.cuda.CUDAGraph()
        with _undisturbed(), torch.cuda.stream(torch.cuda.Stream(self.torch_device)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        return graph.replay
