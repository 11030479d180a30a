"""The GPU backend: Triton kernels on quantised weights. A pass is recorded, planned, and run as a graph."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from numpy.lib import NumpyVersion

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.gpu.device import Device
from tokenleap.backends.gpu.weights import GpuWeights
from tokenleap.backends.interface import Backend, PassFunction, Precision, Runtime
from tokenleap.backends.pytorch import TorchBackend
from tokenleap.errors import OptionError, first_line
from tokenleap.reporting import log


class GpuBackend:
    prefill_chunk = 128

    def __init__(self, name: str, device: Device, fallback: Backend) -> None:
        self.device, self._device, self._fallback = name, device, fallback

    def weights(self, precision: Precision) -> GpuWeights:
        return GpuWeights(self._device, precision)

    def runtime(self, threads: int | None) -> Runtime:
        from tokenleap.backends.gpu.runtime import GpuRuntime

        return GpuRuntime(self._device)

    def replacement(self, function: PassFunction, specs: Sequence[CacheSpec], vocabulary: int) -> Backend | None:
        try:
            from tokenleap.backends.gpu.check import check_kernels

            check_kernels(self._device, function, specs, vocabulary)
        except MemoryError:
            raise
        except Exception as error:  # Triton, the C compiler that it calls and the driver each raise their own
            return _falling_back(self._fallback, f"its kernels failed their check ({first_line(error)})")
        return None


def gpu_backend(name: str) -> Backend:
    """For `cuda[:N]` or `triton-cpu`. Triton either interprets or compiles, for the whole process."""
    interpreted = name == "triton-cpu"
    fallback = TorchBackend("torch-cpu" if interpreted else name)
    if interpreted and "triton" not in sys.modules and find_spec("triton"):
        os.environ["TRITON_INTERPRET"] = "1"
    version = tuple(map(int, import_module("triton").__version__.split(".")[:2])) if find_spec("triton") else ()
    # The interpreter of 3.6 fails with NumPy 2.4, and that of 3.9 does not.
    if interpreted and version < ((3, 9) if NumpyVersion(np.__version__) >= "2.4.0" else (3, 6)):
        raise OptionError('the device triton-cpu needs a recent Triton; run: pip install "triton>=3.9"')
    if version < (3, 6):
        return _falling_back(fallback, "it needs Triton 3.6 or later, which comes with PyTorch 2.10 on Linux")
    if interpreted != import_module("tokenleap.backends.gpu.kernels").INTERPRETED:
        raise OptionError(f"the device {name} needs a process that starts with TRITON_INTERPRET={int(interpreted)}")
    if interpreted:
        return GpuBackend(name, Device.interpreter(), fallback)
    device = torch.device(fallback.device.removeprefix("torch-"))
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return _falling_back(fallback, "it needs an NVIDIA GPU of compute capability 8.0 or later")
    return GpuBackend(str(device), Device.cuda(device), fallback)


def _falling_back(fallback: Backend, reason: str) -> Backend:
    log.warning(
        "not using the GPU backend: %s. Going on with %s, which is slower and not exact", reason, fallback.device
    )
    return fallback
