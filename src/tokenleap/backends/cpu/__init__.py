"""The native backend: packed weights, and passes that are recorded once and replayed in one call."""

from tokenleap.backends.cpu.runtime import CpuRuntime
from tokenleap.backends.cpu.weights import CpuWeights
from tokenleap.backends.interface import Precision


class CpuBackend:
    device = "cpu"
    prefill_chunk = 64  # With a dense model, a longer chunk is no faster and delays cancellation.

    def weights(self, precision: Precision) -> CpuWeights:
        return CpuWeights(precision)

    def runtime(self, threads: int | None) -> CpuRuntime:
        return CpuRuntime(threads)

    def replacement(self, *network: object) -> None:
        return None
