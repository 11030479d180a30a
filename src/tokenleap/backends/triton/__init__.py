"""The Triton backend: the kernels and launches of `backends/gpu` for NVIDIA's GPUs, with torch for their memory."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from numpy.lib import NumpyVersion

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.gpu import GpuBackend
from tokenleap.backends.gpu.device import Device
from tokenleap.backends.interface import Backend, PassFunction
from tokenleap.backends.pytorch import TorchBackend
from tokenleap.backends.triton.check import check_kernels
from tokenleap.errors import OptionError, first_line
from tokenleap.reporting import log


class TritonBackend(GpuBackend):
    def __init__(self, device: Device, fallback: Backend) -> None:
        super().__init__(device)
        self._fallback = fallback

    def replacement(self, function: PassFunction, specs: Sequence[CacheSpec], vocabulary: int) -> Backend | None:
        try:
            check_kernels(self._device, function, specs, vocabulary)
        except MemoryError:
            raise
        except Exception as error:  # Triton, the C compiler that it calls and the driver each raise their own errors.
            return _falling_back(self._fallback, f"its kernels failed their check ({first_line(error)})")
        return None


def triton_backend(name: str) -> Backend:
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

    # These import Triton, which is only now known to be there.
    from tokenleap.backends.triton.device import TritonDevice
    from tokenleap.backends.triton.kernels import INTERPRETED

    if interpreted != INTERPRETED:
        raise OptionError(f"the device {name} needs a process that starts with TRITON_INTERPRET={int(interpreted)}")
    if interpreted:
        return TritonBackend(TritonDevice.interpreter(), fallback)
    device = torch.device(fallback.device.removeprefix("torch-"))
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return _falling_back(fallback, "it needs an NVIDIA GPU of compute capability 8.0 or later")
    return TritonBackend(TritonDevice.cuda(device), fallback)


def _falling_back(fallback: Backend, reason: str) -> Backend:
    log.warning(
        "not using the Triton backend: %s. Going on with %s, which is slower and not exact", reason, fallback.device
    )
    return fallback
