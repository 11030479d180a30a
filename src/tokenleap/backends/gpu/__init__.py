"""What GPU backends share: packed weights, the plan of a pass, block tables and buffers. It imports no GPU library.

A backend brings a `Device`, with a kernel for each record in `launches.py`, and checks those kernels at load.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.backends.gpu.device import Device
from tokenleap.backends.gpu.runtime import GpuRuntime
from tokenleap.backends.gpu.weights import GpuWeights
from tokenleap.backends.interface import Backend, PassFunction, Precision


class GpuBackend(ABC):
    prefill_chunk = 128

    def __init__(self, device: Device) -> None:
        self.device, self._device = device.name, device

    def weights(self, precision: Precision) -> GpuWeights:
        return GpuWeights(self._device, precision)

    def runtime(self, threads: int | None) -> GpuRuntime:
        return GpuRuntime(self._device)

    @abstractmethod
    def replacement(self, function: PassFunction, specs: Sequence[CacheSpec], vocabulary: int) -> Backend | None: ...
