"""`Runtime` for the CPU: one engine's threads, programs and caches."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from tokenleap.backends.cache import Cache, CacheSpec
from tokenleap.backends.cpu.machine import allocate, new_executor
from tokenleap.backends.cpu.program import CpuProgram
from tokenleap.backends.cpu.storage import CpuStorage
from tokenleap.backends.interface import Floats, PassFunction, SamplingRule
from tokenleap.errors import OptionError

_OWN_NOISE = np.empty(0, np.int32)


class CpuRuntime:
    def __init__(self, threads: int | None) -> None:
        self._executor, self._description = new_executor(threads)

    def describe(self) -> str:
        return f"cpu ({self._description})"

    def compile(self, function: PassFunction) -> CpuProgram:
        return CpuProgram(self._executor, function)

    def new_cache(self, specs: Sequence[CacheSpec], slots: int, max_pending: int | None = None) -> Cache:
        try:
            return Cache(CpuStorage(specs, slots, max_pending or slots))
        except MemoryError:
            raise OptionError(f"not enough memory for a cache of {slots:,} tokens; lower context") from None

    def join(self, arrays: Sequence[Floats], axis: int) -> Floats:
        return np.concatenate(arrays, axis)

    def to_numpy(self, array: Floats) -> Floats:
        return array

    def rank(self, logits: Floats, row: int, rule: SamplingRule, count: int) -> list[tuple[int, float]]:
        scores = logits[row]
        if rule.adjust:
            scores = scores.copy()
            rule.adjust(scores)
        noise_ids = _OWN_NOISE if rule.noise_ids is None else rule.noise_ids
        return self._executor.rank(scores, *rule.filter, rule.key, count, noise_ids)

    def bandwidth_meter(self) -> Callable[[], float]:
        memory = allocate(1 << 30).view(np.float32)  # far more than a processor's cache
        memory.fill(1)

        def measure(part: Floats, fetch: bool) -> float:
            start = time.perf_counter()
            bytes_read = self._executor.read_memory(part, fetch)
            return bytes_read / (time.perf_counter() - start)

        # Prefetching helps some processors and hinders others, so the faster of the two ways counts.
        first, second = np.split(memory, 2)
        return lambda: max(measure(first, False), measure(second, True))
