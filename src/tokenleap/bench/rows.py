"""Times one target pass by its number of rows, beside its bounds: reading weights and cache, and the arithmetic."""

import time
from statistics import median
from typing import Any

from tokenleap.backends.cache import CacheLayout
from tokenleap.backends.cache_specs import with_kv_quant
from tokenleap.backends.cpu.runtime import CpuRuntime
from tokenleap.errors import OptionError
from tokenleap.models.loading import Model
from tokenleap.models.runner import ModelRunner, SequenceInput
from tokenleap.reporting import progress

ROW_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 32)
_ROUNDS = 9
_PREFILL_CHUNK = 64
_WARM_UP = 24  # The CPU backend mostly settles how it reads weights within this many passes of one row.


def time_rows(target: Model, threads: int | None, depth: int, kv_quant: str) -> dict[str, Any]:
    """`depth` tokens are in the cache. Each round times every row count and the bandwidth; figures are medians."""
    network, runtime = target.network, target.backend.runtime(threads)
    if depth + ROW_COUNTS[-1] > network.max_context:
        raise OptionError(f"depth can be at most {network.max_context - ROW_COUNTS[-1]:,} for {target.name}")
    runner = ModelRunner(network, runtime)
    specs = with_kv_quant(network.cache_specs, kv_quant)
    cache = CacheLayout(runtime, specs, depth + _PREFILL_CHUNK).new_cache()
    cache.reserve(depth + _PREFILL_CHUNK)  # No timed pass should allocate.

    def tokens(count: int) -> list[int]:  # The tokens vary, or all rows would share the same experts.
        return [(len(cache.tokens) + i) * 7919 % network.vocab_size for i in range(count)]

    with progress("filling the cache", depth) as advance:
        while count := min(_PREFILL_CHUNK, depth - len(cache.tokens)):
            runner.run([SequenceInput.chain(cache, tokens(count))])
            cache.keep(range(count))
            advance(count)

    def timed(rows: int) -> float:
        start = time.perf_counter()
        runtime.to_numpy(runner.run([SequenceInput.chain(cache, tokens(rows), rows)]).logits[:1])
        elapsed = time.perf_counter() - start
        cache.keep([])
        return elapsed

    seconds: dict[int, list[float]] = {rows: [] for rows in ROW_COUNTS}
    arithmetic: dict[int, list[float]] = {rows: [] for rows in ROW_COUNTS}  # Only the CPU backend can measure this.
    measure, bandwidths = runtime.bandwidth_meter(), []
    with progress("timing passes", _ROUNDS) as advance:
        for _ in range(_WARM_UP):
            timed(1)
        for _ in range(_ROUNDS):
            for rows in ROW_COUNTS[::-1]:
                seconds[rows].append(timed(rows))
                if isinstance(runtime, CpuRuntime):
                    with runtime.weights_in_cache():
                        arithmetic[rows].append(timed(rows))
            bandwidths.append(measure())
            advance(1)

    bytes_read = target.bytes_per_pass + sum(spec.bytes_read(depth) for spec in specs)
    return {
        "model": target.name,
        "machine": runtime.describe(),
        "depth": depth,
        "bandwidth": median(bandwidths),
        "bytes_read": bytes_read,
        "read_seconds": bytes_read / median(bandwidths),
        "passes": [
            {"rows": rows, "seconds": median(seconds[rows]), "arithmetic_seconds": median(alone) if alone else None}
            for rows, alone in arithmetic.items()
        ],
    }
