"""`Runtime` for any GPU."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from tokenleap.backends.budget import MemoryBudget
from tokenleap.backends.cache import Place
from tokenleap.backends.cache_specs import BlockSpecs, CacheSpec
from tokenleap.backends.cpu.runtime import CpuRuntime
from tokenleap.backends.gpu.buffers import Region
from tokenleap.backends.gpu.cache_map import CacheMap
from tokenleap.backends.gpu.device import Device
from tokenleap.backends.gpu.notes import NotesPool, sequence_bytes
from tokenleap.backends.gpu.program import GpuProgram
from tokenleap.backends.gpu.storage import AddressTable, GpuBlockStore, GpuStorage
from tokenleap.backends.gpu.stream import DeviceArray, Stream
from tokenleap.backends.interface import SHORTLIST, Floats, PassFunction, SamplingRule


class GpuRuntime:
    def __init__(self, device: Device) -> None:
        self._device, self._stream = device, Stream(device)
        self._host = CpuRuntime(1)
        self._maps: dict[Hashable, CacheMap] = {}
        self._pools: dict[Hashable, NotesPool] = {}

    def describe(self) -> str:
        return self._device.describe()

    def arithmetic(self) -> str:
        return self._device.arithmetic()

    def compile(self, function: PassFunction) -> GpuProgram:
        return GpuProgram(function, self._stream)

    def new_block_store(self, specs: BlockSpecs) -> GpuBlockStore:
        return GpuBlockStore(specs, self._stream)

    def new_storage(
        self,
        specs: Sequence[CacheSpec],
        places: Mapping[int, Place],
        max_pending: int,
        budget: MemoryBudget,
    ) -> GpuStorage:
        tables = list(dict.fromkeys(place.table.on_device for place in places.values()))
        numbers = {layer: tables.index(place.table.on_device) for layer, place in places.items()}
        if (key := (*specs, *numbers.items())) not in self._maps:
            self._maps[key] = CacheMap(self._device, specs, numbers)
        cache_map = self._maps[key]
        if (pool_key := (cache_map, max_pending, budget)) not in self._pools:
            self._pools[pool_key] = NotesPool(4 * cache_map.notes, max_pending, budget)
        addresses = [each for each in tables if isinstance(each, AddressTable)]
        return GpuStorage(self._stream, cache_map, addresses, self._pools[pool_key])

    def state_bytes(self, specs: Sequence[CacheSpec], max_pending: int) -> int:
        return sequence_bytes(specs)

    def memory(self) -> tuple[int, int]:
        return self._device.memory()

    def num_warm_ups(self) -> int:
        return self._stream.num_warm_ups

    def bandwidth_meter(self) -> Callable[[], float]:
        return self._device.bandwidth_meter()

    def to_numpy(self, array: DeviceArray | Region) -> Floats:
        return self._device.read(array.ready() if isinstance(array, DeviceArray) else array)

    def join(self, arrays: Sequence[DeviceArray], axis: int) -> DeviceArray:
        return DeviceArray(self._stream, self._device.join([array.ready() for array in arrays], axis))

    def rank(self, logits: DeviceArray, row: int, rule: SamplingRule, count: int) -> list[tuple[int, float]]:
        """The pass has brought back each row's best tokens. A rule that may pick another needs the whole row."""
        sampled = rule.filter.temperature > 0
        if not logits.best or rule.adjust or count > SHORTLIST or (sampled and not 0 < rule.filter.top_k <= SHORTLIST):
            return self._host.rank(self.to_numpy(logits[row : row + 1]), 0, rule, count)
        values, ids, log_total = logits.best.values, logits.best.ids[row], logits.best.log_totals[row, 0]
        if not math.isfinite(log_total):
            return []
        if sampled:
            rule = rule._replace(noise_ids=ids if rule.noise_ids is None else rule.noise_ids[ids])
            return [(int(ids[place]), p) for place, p in self._host.rank(values, row, rule, count)]
        best = np.argsort(-values[row], kind="stable")[:count].tolist()
        return [(int(ids[i]), math.exp(values[row, i] - log_total)) for i in best if values[row, i] > -math.inf]
