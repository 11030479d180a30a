"""A tensor as it lies in a checkpoint file, read only when asked."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenleap.errors import CheckpointError

FLOAT_FORMATS = ("F32", "F16", "BF16")


class Conversion(Protocol):
    """Gives the rows of a matrix that its file holds in another form."""

    def read(self, start: int, stop: int) -> NDArray[np.uint8]: ...


@dataclass(frozen=True, eq=False)
class StoredTensor:
    path: Path
    offset: int
    num_bytes: int
    format: str  # This is a GGUF type name, such as BF16 or Q4_K.
    shape: tuple[int, ...]  # The outermost dimension comes first.
    row_order: NDArray[np.intp] | None = None  # Row i is the file's row row_order[i].
    conversion: Conversion | None = None  # With a conversion, `format`, `shape` and `num_bytes` describe its result.

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def holds_weights(self) -> bool:
        """Whether backends can read it: it has floats, or whole blocks (of 32 * n values) of a quantised type."""
        is_quantised = not re.fullmatch(r"[IUC]\d+|BOOL|B?F\d.*", self.format)
        return self.format in FLOAT_FORMATS or (is_quantised and self.shape[-1] % 32 == 0)

    def rows(self, start: int, stop: int) -> "StoredTensor":
        """Some consecutive rows, as a matrix of their own."""
        if self.row_order is not None or self.conversion:
            return self.reordered(np.arange(start, stop))
        row_bytes = self.num_bytes // self.num_rows
        shape = (stop - start, self.shape[-1])
        return StoredTensor(self.path, self.offset + start * row_bytes, (stop - start) * row_bytes, self.format, shape)

    def split(self, count: int) -> list["StoredTensor"]:
        """`count` matrices with equal numbers of rows."""
        rows = self.num_rows // count
        return [self.rows(index * rows, (index + 1) * rows) for index in range(count)]

    def reordered(self, order: NDArray[np.intp]) -> "StoredTensor":
        """The rows that `order` lists, as a matrix of their own. A vector's rows are its values."""
        whole = self if len(self.shape) > 1 else replace(self, shape=(self.shape[0], 1))
        num_bytes = whole.num_bytes // whole.num_rows * len(order)
        order = order if self.row_order is None else self.row_order[order]
        return replace(whole, num_bytes=num_bytes, shape=(len(order), whole.shape[-1]), row_order=order)

    def read_ints(self) -> NDArray[np.int64]:
        if self.format not in ("I32", "I64"):
            return self.read_floats().reshape(-1).astype(np.int64)
        return (
            self.read_rows(0, self.num_rows).view("<i4" if self.format == "I32" else "<i8").reshape(-1).astype(np.int64)
        )

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """The rows' bytes, [rows, bytes per row]."""
        if self.row_order is not None:
            wanted = self.row_order[start:stop]
            low = int(wanted.min())
            return self._read_span(low, int(wanted.max()) + 1)[wanted - low]
        return self._read_span(start, stop)

    def read_floats(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """The rows' values, [rows, width]."""
        raw = self.read_rows(start, self.num_rows if stop is None else stop)
        if self.format == "BF16":
            return np.asarray(np.left_shift(raw.view("<u2"), 16, dtype=np.uint32)).view(np.float32)
        if self.format in ("F32", "F16"):
            return raw.view("<f4" if self.format == "F32" else "<f2").astype(np.float32, copy=False)

        import gguf

        try:
            return gguf.dequantize(raw, gguf.GGMLQuantizationType[self.format]).astype(np.float32, copy=False)
        except (KeyError, NotImplementedError):
            raise CheckpointError(
                f"{self.path} has weights of type {self.format}, which is not supported; use another quantisation"
            ) from None

    def _read_span(self, start: int, stop: int) -> NDArray[np.uint8]:
        if self.conversion:
            return self.conversion.read(start, stop)
        # A plain read, not a mapping: the file's pages would count towards this process's memory.
        row_bytes = self.num_bytes // self.num_rows
        rows = np.empty((stop - start, row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * row_bytes)
                count = file.readinto(rows.data)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {error.strerror}") from None
        if count != rows.size:
            raise CheckpointError(f"{self.path} is truncated; download it again")
        return rows
