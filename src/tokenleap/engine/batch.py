"""Continuous batching: requests join the loop between two steps, as memory allows, and leave it as they end."""

from collections import Counter, deque

from tokenleap.backends.cache import common_prefix
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.request import ResumePoint
from tokenleap.engine.running import RunningRequest, Siblings
from tokenleap.errors import OptionError

MAX_PARALLEL = 128
_WORTH_WAITING = 16  # A request waits for another that is about to read this many of its tokens.


class OutOfMemoryError(OptionError):
    """A request did not fit in memory, though it ran alone and nothing was cached beside it."""


class Batch:
    """Runs `parallel` requests at a time, in order of arrival. With `isolate`, none leaves a trace for the next.

    Jobs take turns: a free place goes to the job that holds the fewest, and one that holds none gets a place at once
    from a job that holds several.

    When memory is short, idle prefixes are evicted first. Then new requests wait, and then the youngest that is running
    goes back to the queue, to resume from whatever is still cached of its text.
    """

    def __init__(self, loop: DecodeLoop, parallel: int, *, isolate: bool = False) -> None:
        self.waiting: deque[RunningRequest] = deque()
        self.running: list[RunningRequest] = []  # The oldest comes first.
        self._loop = loop
        self._caches = loop.ctx.caches
        self.parallel = parallel
        self._isolate = isolate
        self._full = False  # Memory is short, so the next request must wait until one has left.
        if isolate:
            loop.store_nothing()

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def step(self) -> list[RunningRequest]:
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

    def admit(self) -> list[RunningRequest]:
        """Starts the requests that there is room for. Returns those that failed to start."""
        refused: list[RunningRequest] = []
        following: list[RunningRequest] = []  # These wait for a running prompt, and keep their places meanwhile.
        for request in self.running:
            request.awaited = 0
        while len(following) < len(self.waiting):
            places = Counter(each.siblings for each in (*self.running, *following))
            request = self._next_in_turn(places, following)
            if self._full or places.total() >= self.parallel:
                if places[request.siblings] or not self._make_way():
                    break
            elif self._follows_another(request):
                following.append(request)
            else:
                with request.containing_failure():
                    self._full = not self._start(request)
                if request.error:
                    self.remove(request)
                    refused.append(request)
                elif not self._full:
                    self.waiting.remove(request)
        return refused

    def remove(self, request: RunningRequest) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        if request in self.running:
            if request.stats.generated or request.finish_reason:
                request.keys.end()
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

    def _next_in_turn(self, places: Counter[Siblings], following: list[RunningRequest]) -> RunningRequest:
        if newcomer := next((each for each in self.waiting if not places[each.siblings]), None):
            return newcomer
        return min((each for each in self.waiting if each not in following), key=lambda each: places[each.siblings])

    def _make_way(self) -> bool:
        """Preempts the youngest choice of the job that runs the most. Returns False if no job runs several."""
        counts = Counter(each.siblings for each in self.running)
        youngest = max(reversed(self.running), key=lambda each: counts[each.siblings], default=None)
        if youngest is None or counts[youngest.siblings] < 2:
            return False
        self._preempt(youngest)
        self._full = False
        return True

    def _follows_another(self, request: RunningRequest) -> bool:
        """Whether a running request has yet to read or to score the start of this one's prompt, to share it then."""
        if request.num_unscored and any(each.prompt_logprobs is request.prompt_logprobs for each in self.running):
            return True
        leaders = [each for each in self.running if self._caches.in_memory and not each.decoding]
        resumable = request.resumable if leaders else []
        for leader in leaders:
            common = common_prefix(leader.keys.whole(), resumable)
            if common > len(leader.sequence.cache.tokens):
                gain = common - self._loop.sequences.prefixes.tree.match(resumable).length
                if gain < (1 if leader.asked is request.asked else _WORTH_WAITING):
                    continue
                leader.awaited = min(leader.awaited or common, common)
                leader.resume_points.add(ResumePoint(common, lasting=True))
                return True
        return False

    def _start(self, request: RunningRequest) -> bool:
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

    def _stop(self, request: RunningRequest) -> None:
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
                if self._caches.budget.evict_all(in_use_too=True):  # A block that is not shared needs no copy.
                    continue
                request.error = error
            index += 1

    def _preempt(self, request: RunningRequest) -> None:
        self._stop(request)
        self.waiting.appendleft(request)
        self._full = True

    def _pass(self, requests: list[RunningRequest]) -> None:
        try:
            self._loop.step(requests)
        except Exception as error:
            # Drafting or the pass failed, before anything was emitted.
            if len(requests) > 1:
                for request in requests:  # Alone, each shows whether it is the cause.
                    if not request.over:
                        self._pass([request])
            elif isinstance(error, MemoryError) and self._caches.budget.free_all():
                self._pass(requests)
            else:
                requests[0].error = error
