from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.cache import Segment

LAYOUT_VERSION: int
TILE: int

def instruction_sets() -> list[str]: ...
def formats() -> list[str]: ...

class MatrixShape:
    format: str
    file_row_bytes: int
    packed_bytes: int
    def __init__(self, format: str, outputs: int, inputs: int, /) -> None: ...

class Matrix:
    shape: MatrixShape
    def __init__(self, shape: MatrixShape, packed: NDArray[np.uint8]) -> None: ...

class AttentionShape:
    bytes: int
    def __init__(self, heads: int, head_dim: int, slots: int, quantized: bool, /) -> None: ...

class HistoryShape:
    bytes: int
    def __init__(self, width: int, kept: int, max_pending: int, /) -> None: ...

class DeltaShape:
    bytes: int
    def __init__(self, heads: int, key_dim: int, value_dim: int, max_pending: int, /) -> None: ...

class Cache:
    def add_layer(self, shape: AttentionShape | HistoryShape | DeltaShape, memory: NDArray[np.uint8]) -> None: ...
    def keep(self, length: int, path: Sequence[int]) -> None: ...
    def committed_bytes(self, layer: int, /) -> int: ...

class AttentionMask:
    def __init__(self, window: int, from_anchor: bool, causal: bool, /) -> None: ...

class Executor:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def pack(self, shape: MatrixShape, rows: NDArray[np.uint8], packed: NDArray[np.uint8], /) -> None: ...
    def quantize(self, shape: MatrixShape, values: NDArray[np.float32], rows: NDArray[np.uint8], /) -> None: ...
    def read_memory(self, data: NDArray[np.float32], fetch: bool, /) -> int: ...
    def rank(
        self,
        logits: NDArray[np.float32],
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        key: int,
        n: int,
        noise_ids: NDArray[np.int32],  # or empty
        /,
    ) -> list[tuple[int, float]]: ...

# Also has a method for each operation in csrc/ops.h, which appends it to the plan.
class Plan:
    def __init__(self, registers: int, /) -> None: ...
    def write_ids(self, register: int, ids: Sequence[int], /) -> None: ...
    def write(self, register: int, values: NDArray[np.float32], /) -> None: ...
    def read(self, register: int, /) -> NDArray[np.float32] | NDArray[np.int32]: ...
    def run(self, executor: Executor, segments: Sequence[Segment], step: int, /) -> int:
        """Runs from `step` on. Returns 0 at the end, or after 0.2 s the step to resume at, so that Ctrl-C is seen."""
