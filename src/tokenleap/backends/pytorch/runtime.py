"""`Runtime` for a torch device."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from tokenleap.backends.budget import MemoryBudget
from tokenleap.backends.cache import Place
from tokenleap.backends.cache_specs import AttentionSpec, BlockSpecs, CacheSpec
from tokenleap.backends.cpu.runtime import CpuRuntime
from tokenleap.backends.interface import SHORTLIST, Floats, PassFunction, SamplingRule
from tokenleap.backends.pytorch.block_store import TorchBlockStore, allocating
from tokenleap.backends.pytorch.program import Capture, TorchProgram, cuda_capture
from tokenleap.backends.pytorch.storage import TorchStorage


class TorchRuntime:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._host = CpuRuntime(1)
        self._shortlisted: tuple[Tensor, Floats] | None = None
        self._programs: WeakSet[TorchProgram] = WeakSet()
        self._num_warm_ups = 0

    def describe(self) -> str:
        return (
            f"{self._device} ({torch.cuda.get_device_name(self._device) if self._device.type == 'cuda' else 'torch'})"
        )

    def arithmetic(self) -> str:
        return f"{self.describe()}, {self._dtype}, torch {torch.__version__}"

    def compile(self, function: PassFunction) -> TorchProgram:
        self._programs.add(program := TorchProgram(function, self._device, self._new_capture, self._note_warm_up))
        return program

    def new_block_store(self, specs: BlockSpecs) -> TorchBlockStore:
        return TorchBlockStore(specs, self._device, self._dtype, self._drop_graphs)

    def new_storage(
        self, specs: Sequence[CacheSpec], places: Mapping[int, Place], max_pending: int, budget: MemoryBudget
    ) -> TorchStorage:
        with allocating():
            return TorchStorage(specs, places, self._device)

    def state_bytes(self, specs: Sequence[CacheSpec], max_pending: int) -> int:
        return sum(spec.bytes_read(0) for spec in specs if not isinstance(spec, AttentionSpec))

    def memory(self) -> tuple[int, int]:
        device = self._device
        if device.type == "cuda":  # Memory that torch has reserved and is not using counts as free.
            free, total = torch.cuda.mem_get_info(device)
            return total, free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if device.type == "mps":
            total = torch.mps.recommended_max_memory()
            return total, total - torch.mps.current_allocated_memory()
        return self._host.memory()

    def to_numpy(self, array: Tensor) -> Floats:
        return array.cpu().numpy()

    def join(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(arrays), axis)

    def rank(self, logits: Tensor, row: int, rule: SamplingRule, count: int) -> list[tuple[int, float]]:
        """The device finds every row's best tokens, which come back in one copy; the native rule picks among them."""
        sampled = rule.filter.temperature > 0
        if rule.adjust or (sampled and not 0 < rule.filter.top_k <= SHORTLIST):
            return self._host.rank(self.to_numpy(logits[row : row + 1]), 0, rule, count)
        if self._shortlisted is None or self._shortlisted[0] is not logits:
            values, tokens = logits.topk(min(SHORTLIST, logits.shape[1]))
            self._shortlisted = logits, self.to_numpy(torch.cat([logits.logsumexp(1, keepdim=True), values, tokens], 1))
        log_total, (scores, ids) = self._shortlisted[1][row, 0], self._shortlisted[1][row, 1:].reshape(2, -1)
        if not math.isfinite(log_total):
            return []
        dense = np.full((1, logits.shape[1]), -np.inf, np.float32)
        dense[0, ids.astype(np.intp)] = scores
        mass = 1.0 if sampled else float(np.exp(scores - log_total).sum())
        return [(token, p * mass) for token, p in self._host.rank(dense, 0, rule, count)]

    def num_warm_ups(self) -> int:
        return self._num_warm_ups

    def bandwidth_meter(self) -> Callable[[], float]:
        memory = torch.ones(1 << 28, device=self._device)

        def measure() -> float:
            start = time.perf_counter()
            memory.sum().item()
            return memory.nbytes / (time.perf_counter() - start)

        return measure

    def _note_warm_up(self) -> None:
        self._num_warm_ups += 1

    def _drop_graphs(self) -> None:
        """A graph holds the addresses of the blocks' tensors, which are about to change."""
        for program in self._programs:
            program.drop_graphs()

    def _new_capture(self) -> Capture | None:
        return cuda_capture(self._device) if self._device.type == "cuda" else None
