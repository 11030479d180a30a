"""What runs a server's requests. On one machine that is the batch thread."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Protocol

from tokenleap.engine.batch_thread import BatchThread, Updates
from tokenleap.engine.request import Request
from tokenleap.prefix_cache.keys import Sharing


class Worker(Protocol):
    """The part of `BatchThread` that the routes use. A cluster's replicas stand behind it too."""

    @property
    def num_cores(self) -> int: ...

    @property
    def failure(self) -> Exception | None: ...

    @property
    def can_erase(self) -> bool:
        """Whether it keeps prefixes on a disk from which `erase` can take them."""

    async def submit(self, requests: Sequence[Request], executor: Executor | None = None) -> Updates: ...

    async def erase(self, sharing: Sharing, tokens: Sequence[int]) -> None: ...


class LocalWorker(BatchThread):
    num_cores = 1

    @property
    def can_erase(self) -> bool:
        return self._core.persists
