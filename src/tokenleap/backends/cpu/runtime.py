"""`Runtime` for the CPU: one engine's threads, programs and caches."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product

import numpy as np

from tokenleap.backends.budget import MemoryBudget
from tokenleap.backends.cache import Place
from tokenleap.backends.cache_specs import AttentionSpec, BlockSpecs, CacheSpec
from tokenleap.backends.cpu.machine import allocate, check_room, new_executor, unmapped_memory, usable_cores
from tokenleap.backends.cpu.program import CpuProgram
from tokenleap.backends.cpu.storage import CpuBlockStore, CpuStorage, recurrent_shape
from tokenleap.backends.interface import Floats, PassFunction, SamplingRule

_OWN_NOISE = np.empty(0, np.int32)


class CpuRuntime:
    def __init__(self, threads: int | None) -> None:
        self._threads = threads or usable_cores()
        self._executor, self._description = new_executor(self._threads)

    def describe(self) -> str:
        return f"cpu ({self._description})"

    def arithmetic(self) -> str:
        return "cpu"  # No result depends on the instruction set or the threads.

    def compile(self, function: PassFunction) -> CpuProgram:
        return CpuProgram(self._executor, function)

    def new_block_store(self, specs: BlockSpecs) -> CpuBlockStore:
        return CpuBlockStore(specs, self._threads)

    def new_storage(
        self, specs: Sequence[CacheSpec], places: Mapping[int, Place], max_pending: int, budget: MemoryBudget
    ) -> CpuStorage:
        if size := self.state_bytes(specs, max_pending):
            check_room(size)
        return CpuStorage(specs, places, max_pending)

    def state_bytes(self, specs: Sequence[CacheSpec], max_pending: int) -> int:
        return sum(recurrent_shape(spec, max_pending).bytes for spec in specs if not isinstance(spec, AttentionSpec))

    def memory(self) -> tuple[int, int]:
        return unmapped_memory()

    def num_warm_ups(self) -> int:
        return 0  # One plan serves every shape.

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
        memory = allocate(1 << 30).view(np.float32)  # A gigabyte is far more than a processor's cache holds.
        memory.fill(1)

        def measure(part: Floats, streams: bool, fetch: bool) -> float:
            start = time.perf_counter()
            bytes_read = self._executor.read_memory(part, streams, fetch)
            return bytes_read / (time.perf_counter() - start)

        # Streams and prefetches each help some processors and hinder others, so the fastest of the four ways counts.
        ways = list(zip(np.split(memory, 4), product((False, True), repeat=2), strict=True))
        return lambda: max(measure(part, *way) for part, way in ways)

    @contextmanager
    def weights_in_cache(self) -> Iterator[None]:
        """Passes then give wrong results, in the time that their arithmetic takes."""
        self._executor.weights_in_cache = True
        try:
            yield
        finally:
            self._executor.weights_in_cache = False
