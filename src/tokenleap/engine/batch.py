"""Continuous batching: requests join the loop between two steps, as memory allows, and leave it as they end."""

from collections import deque

from tokenleap.backends.cache import common_prefix
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.request import Request
from tokenleap.errors import OptionError

MAX_PARALLEL = 128
_WORTH_WAITING = 16  # tokens that another request is about to read


class OutOfMemoryError(OptionError):
    """A request did not fit in memory, though it ran alone and nothing was cached beside it."""


class Batch:
    """Runs `parallel` requests at a time, in order of arrival. With `isolate`, none leaves a trace for the next.

    When memory is short, idle prefixes are evicted first. Then new requests wait, and then the youngest that is running
    goes back to the queue, to resume from whatever is still cached of its text.
    """

    def __init__(self, loop: DecodeLoop, parallel: int, *, isolate: bool = False) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self._loop = loop
        self._caches = loop.ctx.caches
        self._parallel = parallel
        self._isolate = isolate
        self._full = False  # whether the next request must wait until one has left
        if isolate:
            loop.store_nothing()

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def step(self) -> list[Request]:
        """One pass. Returns the requests that took part or failed; those that are over have left the batch."""
        refused = self.admit()
        try:
            self._reserve()
            if ready := [request for request in self.running if not request.over]:
                self._pass(ready)
        except BaseException:
            for request in self.running:
                request.sequence.intact = False
            raise
        stepped = list(self.running)
        for request in stepped:
            if request.over:
                self.remove(request)
        return refused + stepped

    def admit(self) -> list[Request]:
        """Starts the requests that there is room for. Returns those that failed to start."""
        refused, following = [], 0
        for request in self.running:
            request.awaited = 0
        while not self._full and following < len(self.waiting) and len(self.running) + following < self._parallel:
            request = self.waiting[following]
            if self._follows_another(request):
                following += 1  # it keeps its place in the batch
                continue
            with request.containing_failure():
                self._full = not self._start(request)
            if request.error:
                self.remove(request)
                refused.append(request)
            elif not self._full:
                del self.waiting[following]
        return refused

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        if request in self.running:
            self._stop(request)
        self._full = False
        if isinstance(request.error, MemoryError):
            request.error = OutOfMemoryError(
                f"not enough memory for a text of {len(request.token_ids):,} tokens ({request.error}); "
                "shorten it, or use kv_quant or a smaller model"
            )

    def settle(self) -> None:
        """Gets back within the budget, which a request that runs alone may exceed."""
        self._caches.budget.settle()

    def _follows_another(self, request: Request) -> bool:
        """Whether a running request has yet to read the start of this one's prompt, which it will then share."""
        for leader in self.running if self._caches.in_memory else ():
            if leader.decoding:
                continue
            common = common_prefix(leader.token_ids, resumable := request.resumable)
            if common > len(leader.sequence.cache.tokens):
                if common - self._loop.sequences.prefixes.tree.match(resumable).length < _WORTH_WAITING:
                    continue
                leader.awaited = min(leader.awaited or common, common)
                leader.resume_points = leader.resume_points | {common: True}
                return True
        return False

    def _start(self, request: Request) -> bool:
        """Returns False if the prompt would not fit beside those of the running requests."""
        budget = self._caches.budget
        budget.overdraft = not self.running
        try:
            self._loop.attach(request)
        except MemoryError:
            if self.running:
                return False
            raise
        self.running.append(request)
        ahead = self._loop.ctx.max_expanded + 1
        if len(self.running) > 1 and not budget.can_use(
            sum(each.sequence.missing_bytes(len(each.token_ids) + ahead) for each in self.running)
        ):
            self._loop.detach(self.running.pop())
            return False
        self._loop.admit(request)
        return True

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        try:
            with request.containing_failure():
                self._loop.release(request)
        finally:
            self._loop.detach(request)
        if self._isolate:
            with request.containing_failure():
                self._loop.reset()

    def _reserve(self) -> None:
        """The oldest requests get their blocks first."""
        index = 0
        while index < len(self.running):
            self._caches.budget.overdraft = len(self.running) == 1
            request = self.running[index]
            try:
                self._loop.reserve(request)
            except MemoryError as error:
                if len(self.running) > 1:
                    self._preempt(self.running[-1])
                    continue
                if self._caches.budget.evict_all(in_use_too=True):  # a block that is not shared needs no copy
                    continue
                request.error = error
            index += 1

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        self.waiting.appendleft(request)
        self._full = True

    def _pass(self, requests: list[Request]) -> None:
        try:
            self._loop.step(requests)
        except Exception as error:
            # Drafting or the pass failed, before anything was emitted.
            if len(requests) > 1:
                for request in requests:  # alone, each shows whether it is the cause
                    if not request.over:
                        self._pass([request])
            elif isinstance(error, MemoryError) and self._caches.budget.free_all():
                self._pass(requests)
            else:
                requests[0].error = error
