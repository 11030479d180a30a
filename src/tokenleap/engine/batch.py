"""Continuous batching: requests join the loop between two steps, and leave it as they end."""

from collections import deque

from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.prefix_cache.pool import PrefixCache
from tokenleap.engine.request import Request

MAX_PARALLEL = 128


class Batch:
    """Runs `parallel` requests at a time, in order of arrival. With `isolate`, none leaves a trace for the next."""

    def __init__(self, loop: DecodeLoop, pool: PrefixCache, parallel: int, *, isolate: bool = False) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._loop = loop
        self._pool = pool
        self._parallel = parallel
        self._isolate = isolate
        if isolate:
            loop.store_nothing()

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def step(self) -> list[Request]:
        """One pass. Returns the requests that took part; those among them that are over have left the batch."""
        refused = self._admit()
        stepped = list(self.running)
        if stepped:
            self._pass(stepped)
        for request in stepped:
            if request.over:
                self.remove(request)
        return refused + stepped

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        elif request in self.running:
            self.running.remove(request)
            with request.containing_failure():
                self._loop.release(request)
            with request.containing_failure():
                if self._isolate:
                    self._loop.reset([request.sequence])
            self._pool.give_back(request)
            del request.sequence  # or whoever keeps the request would keep its caches

    def _admit(self) -> list[Request]:
        refused = []
        while self.waiting and len(self.running) < self._parallel:
            request = self.waiting.popleft()
            with request.containing_failure():
                request.sequence = self._pool.take(request.token_ids)
                self.running.append(request)
                self._loop.admit(request, request.sequence)
            if request.error:
                self.remove(request)
                refused.append(request)
        return refused

    def _pass(self, requests: list[Request]) -> None:
        try:
            self._loop.step(requests)
        except Exception as error:
            if len(requests) == 1:
                requests[0].error = error
                return
            # Drafting or the pass failed, before anything was emitted. Alone, each shows whether it is the cause.
            for request in requests:
                if not request.over:
                    self._pass([request])
