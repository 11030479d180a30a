"""The processes that train one draft together. Unless torchrun started several, there is one."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from tokenleap.errors import OptionError, TokenleapError
from tokenleap.reporting import log, progress

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


def launched_rank() -> int | None:
    """This process's rank, if it is one of several that torchrun started."""
    several = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return int(os.environ["RANK"]) if several else None


class Ranks:
    """A lone process. `TorchrunRanks` overrides what must be communicated.

    Every rank must make the same calls of the methods that communicate, in the same order. The first rank leads: it
    alone keeps the clock, reports, and writes every file but the shards of data.
    """

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def seed_suffix(self) -> str:
        """Gives each rank random numbers of its own, and the leader those of a lone process."""
        return f" rank {self.rank}" if self.rank else ""

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def total(self, *values: float) -> list[float]:
        """Each value's sum over the ranks."""
        return list(values)

    def add_up(self, tensors: Sequence["Tensor"]) -> None:
        """Replaces each tensor with its sum over the ranks."""

    def copy_leaders(self, tensors: Sequence["Tensor"]) -> None:
        """Replaces each tensor with the leader's."""

    def leaders(self, value: float) -> float:
        return self.total(value if self.leads else 0.0)[0]

    def each(self, work: Callable[[], T]) -> T:
        """Does `work`, and waits until all have. If it fails on one rank, all raise that error."""
        try:
            result = work()
        except (TokenleapError, OSError) as error:
            self.gather(error)
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise TokenleapError(f"rank {rank} failed: {failure}")
        return result

    def by_leader(self, work: Callable[[], T]) -> T:
        """Only the leader does `work`. All get its result, or its error."""
        results = self.gather(self.each(lambda: [work()] if self.leads else []))
        return results[0][0]

    def agree(self, values: Mapping[str, object]) -> None:
        """Raises on all ranks unless they have the same values."""
        first, *others = self.gather(values)
        for rank, other in enumerate(others, 1):
            for name, value in first.items():
                if other[name] != value:
                    raise OptionError(
                        f"rank {rank}'s {name} is {other[name]!r}, but rank 0's is {value!r}; "
                        "give every rank the same command and files"
                    )

    def note(self, message: str, *arguments: object) -> None:
        if self.leads:
            log.info(message, *arguments)

    def progress(self, description: str) -> AbstractContextManager[Callable[[float], None]]:
        return progress(description, 1) if self.leads else nullcontext(lambda amount: None)
