"""`Runtime` for a torch device."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tokenleap.backends.cache import AttentionSpec, Cache, CacheSpec
from tokenleap.backends.cpu.runtime import CpuRuntime
from tokenleap.backends.interface import Floats, PassFunction, SamplingRule
from tokenleap.backends.pytorch.program import Capture, TorchProgram, cuda_capture
from tokenleap.backends.pytorch.sampling import SHORTLIST
from tokenleap.backends.pytorch.storage import TorchStorage
from tokenleap.errors import OptionError


class TorchRuntime:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._host = CpuRuntime(1)
        self._shortlisted: tuple[Tensor, Floats] | None = None

    def describe(self) -> str:
        return (
            f"{self._device} ({torch.cuda.get_device_name(self._device) if self._device.type == 'cuda' else 'torch'})"
        )

    def compile(self, function: PassFunction) -> TorchProgram:
        return TorchProgram(function, self._device, self._new_capture())

    def new_cache(self, specs: Sequence[CacheSpec], slots: int, max_pending: int | None = None) -> Cache:
        if any(isinstance(spec, AttentionSpec) and spec.quantized for spec in specs):
            raise OptionError("kv_quant needs the device cpu; the torch backend has no 8-bit cache")
        try:
            return Cache(TorchStorage(specs, slots, max_pending or slots, self._device, self._dtype))
        except (torch.OutOfMemoryError, MemoryError):
            raise OptionError(f"{self._device} has no room for a cache of {slots:,} tokens; lower context") from None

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

    def bandwidth_meter(self) -> Callable[[], float]:
        memory = torch.ones(1 << 28, device=self._device)

        def measure() -> float:
            start = time.perf_counter()
            memory.sum().item()
            return memory.nbytes / (time.perf_counter() - start)

        return measure

    def _new_capture(self) -> Capture | None:
        return cuda_capture(self._device) if self._device.type == "cuda" else None
