"""What runs a server's requests. On one machine that is the batch thread."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Protocol

from tokenleap.engine.batch_thread import BatchThread, Updates
from tokenleap.engine.request import Request


class Worker(Protocol):
    """The part of `BatchThread` that the routes use. A cluster's replicas stand behind it too."""

    @property
    def num_cores(self) -> int: ...

    @property
    def failure(self) -> Exception | None: ...

    async def submit(self, requests: Sequence[Request], executor: Executor | None = None) -> Updates: ...


class LocalWorker(BatchThread):
    num_cores = 1
