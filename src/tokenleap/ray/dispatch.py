"""The front end's worker: it runs requests on replicas, and moves them to another when theirs is lost."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TypeAlias

from prometheus_client import Counter, Gauge

from tokenleap.engine.batch_thread import Update
from tokenleap.engine.request import Request
from tokenleap.engine.results import Step
from tokenleap.ray.messages import Progress, RequestState
from tokenleap.ray.placement import Placement
from tokenleap.reporting import log
from tokenleap.server.errors import ApiError
from tokenleap.server.metrics import Metrics
from tokenleap.server.worker import refuse_if_full

MAX_LOSSES = 3  # in a row with no token in between, after which the request itself is the likely cause
Generate: TypeAlias = Callable[[int, list[RequestState]], AsyncGenerator[list[Progress], None]]


class ReplicaLostError(Exception):
    """What a `Generate` raises when its replica has died or cannot be reached."""


@dataclass(eq=False)
class _Job:
    """One HTTP request's choices. They stay together, to share their prompt."""

    unfinished: dict[int, Request]  # by choice
    updates: asyncio.Queue[Update] = field(default_factory=asyncio.Queue)
    submitted_at: float = field(default_factory=time.monotonic)
    losses: int = 0


class Dispatcher:
    """`generate` is `Replica.generate`, on the replica that `placement` chooses. `capacity` is for each replica."""

    def __init__(
        self, generate: Generate, placement: Placement, metrics: Metrics, capacity: int, *, may_idle: bool = False
    ) -> None:
        self.on_stop: list[Callable[[], None]] = []
        self._generate, self._placement, self._metrics = generate, placement, metrics
        self._capacity, self._may_idle = capacity, may_idle
        self._jobs: dict[Request, _Job] = {}  # of every unfinished request
        self._tasks: dict[_Job, asyncio.Task[None]] = {}
        registry = metrics.registry
        self._failovers = Counter("tokenleap_failovers", "Choices that lost their replica", registry=registry)
        replicas = Gauge("tokenleap_replicas", "Replicas that take requests", registry=registry)
        replicas.set_function(lambda: placement.num_replicas)

    @property
    def failure(self) -> ApiError | None:
        """For `/health`. Requests are still taken, and wait for the replica that Ray starts."""
        if self._placement.num_replicas or self._may_idle:
            return None
        return ApiError("no replica is running; `serve status` says why", status=503, code="engine_stopped")

    def check_capacity(self) -> None:
        refuse_if_full(len(self._jobs), self._capacity * max(self._placement.num_replicas, 1))

    def submit(self, requests: Sequence[Request]) -> asyncio.Queue[Update]:
        self.check_capacity()
        job = _Job(dict(enumerate(requests)))
        self._jobs |= dict.fromkeys(requests, job)
        self._tasks[job] = task = asyncio.create_task(self._run(job))
        task.add_done_callback(lambda _: self._tasks.pop(job))
        return job.updates

    def cancel(self, requests: Sequence[Request]) -> None:
        """The other choices of their HTTP request end too."""
        for job in {self._jobs[request] for request in requests if request in self._jobs}:
            self._tasks[job].cancel()
            for choice in list(job.unfinished):
                self._end(job, choice)

    def stop(self) -> None:
        for action in self.on_stop:
            action()

    async def _run(self, job: _Job) -> None:
        try:
            while job.unfinished:
                replica = await self._attempt(job)
                if job.unfinished:
                    job.losses += 1
                    if job.losses == MAX_LOSSES:
                        message = f"{MAX_LOSSES} replicas in a row were lost while they ran this request"
                        raise ApiError(message, status=503, code="engine_stopped")
                    self._failovers.inc(len(job.unfinished))
                    log.warning("the replica %s is lost; another takes up its request", replica)
        except Exception as error:
            for choice, request in list(job.unfinished.items()):
                request.error = error
                self._end(job, choice)
                job.updates.put_nowait(Update(choice, Step([], [], done=True), [], None, error))

    async def _attempt(self, job: _Job) -> str | None:
        """Runs the unfinished choices on one replica until they end or it is lost, and returns its name."""
        choices, requests = list(job.unfinished), list(job.unfinished.values())
        states = [RequestState.of(request) for request in requests]
        earlier = [request.stats if request.stats.generated else None for request in requests]
        with self._placement.call(states[0].prompt, len(states)) as call:
            try:
                async with aclosing(self._generate(call.ticket, states)) as messages:
                    async for message in messages:
                        for progress in message:
                            index = progress.update.choice
                            begun = requests[index].stats.generated
                            progress.apply(requests[index], earlier[index])
                            self._deliver(job, progress.update._replace(choice=choices[index]), first=not begun)
            except ReplicaLostError:
                return call.replica
            if job.unfinished and call.replica:  # its engine has stopped
                self._placement.exclude(call.replica)
            return call.replica

    def _deliver(self, job: _Job, update: Update, *, first: bool) -> None:
        job.losses = 0
        if first and not update.error:
            self._metrics.first_token_seconds.observe(time.monotonic() - job.submitted_at)
        if update.finish_reason or update.error:
            self._end(job, update.choice)
        job.updates.put_nowait(update)

    def _end(self, job: _Job, choice: int) -> None:
        request = job.unfinished.pop(choice)
        del self._jobs[request]
        self._metrics.record(request)
