"""The torch backend: the same networks, run eagerly or as CUDA graphs. Results are exact up to torch's rounding."""

import re

import torch

from tokenleap.backends.interface import Precision
from tokenleap.backends.pytorch.runtime import TorchRuntime
from tokenleap.backends.pytorch.weights import TorchWeights
from tokenleap.errors import OptionError


class TorchBackend:
    def __init__(self, device: str) -> None:
        self.device = re.sub(r"^(torch-)?cuda(?::(.*))?$", lambda match: f"torch-cuda:{int(match[2] or 0)}", device)
        self._device = torch.device(self.device.removeprefix("torch-"))
        if self._device.type == "cuda" and self._device.index >= torch.cuda.device_count():
            found = torch.cuda.device_count()
            raise OptionError(f"no device {device}: PyTorch {torch.__version__} sees {found} CUDA GPUs; use device cpu")
        if self._device.type == "mps" and not torch.backends.mps.is_available():
            raise OptionError("no device mps: PyTorch sees no Apple GPU; use device cpu")
        self._dtype = torch.float32 if self._device.type == "cpu" else torch.bfloat16
        self.prefill_chunk = 64 if self._device.type == "cpu" else 512

    def weights(self, precision: Precision) -> TorchWeights:
        return TorchWeights(self._device, self._dtype)

    def runtime(self, threads: int | None) -> TorchRuntime:
        if threads:
            torch.set_num_threads(threads)  # Torch has one pool for the whole process.
        return TorchRuntime(self._device, self._dtype)

    def replacement(self, *network: object) -> None:
        return None
