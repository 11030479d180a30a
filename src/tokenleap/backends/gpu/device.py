"""All that the shared code asks of a GPU: to allocate, upload, launch and read."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import NDArray

from tokenleap.backends.blocks import Bytes
from tokenleap.backends.gpu.buffers import DType, Region, Staging
from tokenleap.backends.gpu.launches import AttentionSplit, Launch


class Device(Protocol):
    """Work happens in the order of the calls, and only `read` and `synchronize` need wait for it.

    A call that returns new memory raises MemoryError if there is none. Memory is freed when nothing refers to it.
    """

    @property
    def name(self) -> str:
        """As the option `device` spells it."""

    @property
    def attention_split(self) -> AttentionSplit: ...

    def describe(self) -> str: ...

    def arithmetic(self) -> str:
        """Names whatever about the device and its kernels can change the bits of a result."""

    def memory(self) -> tuple[int, int]:
        """The bytes that the device has, and how many of them are free. It is asked often."""

    def room_for_weights(self) -> int:
        """The bytes that are free once all that nothing uses has been given back."""

    def bandwidth_meter(self) -> Callable[[], float]: ...

    def allocate(self, count: int, dtype: DType, *, zeroed: bool = True) -> Region: ...

    def staging(self, count: int, dtype: DType) -> Staging:
        """Zeros in host memory that the device reaches quickly."""

    def upload(self, values: NDArray[Any]) -> Region:
        """New memory that holds the values. As with `write` and `repack`, the caller may change those afterwards."""

    def write(self, values: NDArray[Any], target: Region) -> None: ...

    def repack(self, rows: Bytes, format: str, inputs: int, target: Region) -> None:
        """Writes what `formats.repack` makes of a file's rows."""

    def read(self, source: Region) -> NDArray[Any]: ...
    def copy(self, source: Region, target: Region) -> None: ...
    def clear(self, target: Region) -> None: ...

    def join(self, parts: Sequence[Region], axis: int) -> Region:
        """New memory that holds the parts, concatenated."""

    def take(self, source: Region, rows: list[int]) -> Region:
        """New memory that holds those rows."""

    def bind(self, launches: Sequence[Launch], arena: Region) -> Callable[[], None]:
        """Returns what starts the launches in order, with their buffers in `arena`, and allocates nothing."""

    def launching(self) -> AbstractContextManager[None]:
        """`capture`, and whatever it or `bind` returned, are called only inside this."""

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Returns the quickest way to repeat what `launch` starts. It has been called before."""

    def synchronize(self) -> None:
        """Waits for all work so far. Staging memory then holds what launches copied to it."""
