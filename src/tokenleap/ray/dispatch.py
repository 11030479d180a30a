"""The front end's worker: it runs requests on replicas, and moves them to another when theirs is lost."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import aclosing
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TypeAlias

from prometheus_client import Counter, Gauge

from tokenleap.engine.batch_thread import Updates
from tokenleap.engine.request import Request
from tokenleap.engine.results import DrafterStats, Stats, Update
from tokenleap.prefix_cache.keys import Sharing, TextKeys, keys_of_answered, packed
from tokenleap.ray.placement import Placement
from tokenleap.ray.prompt_index import Routed
from tokenleap.reporting import log
from tokenleap.server.errors import ApiError
from tokenleap.server.metrics import Metrics

MAX_LOSSES = 3  # After this many in a row with no token in between, the request itself is the likely cause.
Generate: TypeAlias = Callable[
    [int, Sequence[Request], Mapping[int, Sequence[int]]], AsyncGenerator[list[Update], None]
]


class ReplicaLostError(Exception):
    """What a `Generate` raises when its replica has died or cannot be reached."""


@dataclass(eq=False)
class _Progress:
    """How far one HTTP request's choices have come. The front end's record is the one that counts."""

    requests: Sequence[Request]
    outputs: dict[int, list[int]]  # Each unfinished choice has its tokens here.
    stats: dict[int, Stats] = field(default_factory=dict)  # Each choice that has begun has its latest here.
    losses: int = 0


class Dispatcher:
    """`generate` is `Replica.generate`, on the replica that `placement` chooses."""

    can_erase = False  # A replica may be gone, and its disk with it, by the time that a response is deleted.

    def __init__(self, generate: Generate, placement: Placement, metrics: Metrics, *, may_idle: bool = False) -> None:
        self._generate, self._placement, self._may_idle = generate, placement, may_idle
        self._tasks: set[asyncio.Task[None]] = set()
        registry = metrics.registry
        self._failovers = Counter("tokenleap_failovers", "Choices that lost their replica", registry=registry)
        replicas = Gauge("tokenleap_replicas", "Replicas that take requests", registry=registry)
        replicas.set_function(lambda: placement.num_replicas)

    @property
    def num_cores(self) -> int:
        return max(self._placement.num_replicas, 1)

    @property
    def failure(self) -> ApiError | None:
        """For `/health`. Requests are still taken, and wait for the replica that Ray starts."""
        if self._placement.num_replicas or self._may_idle:
            return None
        return ApiError("no replica is running; `serve status` says why", status=503, code="engine_stopped")

    async def submit(self, requests: Sequence[Request], executor: Executor | None = None) -> Updates:
        """The choices stay together, to share their prompt."""
        progress = _Progress(requests, {choice: [] for choice in range(sum(each.n for each in requests))})
        updates = Updates(lambda: task.cancel())
        task: asyncio.Task[None] = asyncio.create_task(self._run(progress, updates))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return updates

    async def erase(self, sharing: Sharing, tokens: Sequence[int]) -> None:
        """Nothing that could be deleted has gone to a disk."""

    async def _run(self, progress: _Progress, updates: Updates) -> None:
        try:
            while progress.outputs:
                replica = await self._attempt(progress, updates)
                if progress.outputs:
                    progress.losses += 1
                    if progress.losses == MAX_LOSSES:
                        message = f"{MAX_LOSSES} replicas in a row were lost while they ran this request"
                        raise ApiError(message, status=503, code="engine_stopped")
                    self._failovers.inc(len(progress.outputs))
                    log.warning("the replica %s is lost; another takes up its request", replica)
        except Exception as error:
            updates.put_nowait(error)

    async def _attempt(self, progress: _Progress, updates: Updates) -> str | None:
        """Runs the unfinished choices on one replica until they end or it is lost, and returns its name."""
        requests, outputs, earlier = progress.requests, deepcopy(progress.outputs), dict(progress.stats)
        with self._placement.call(_routed(requests[0]), len(outputs)) as call:
            try:
                async with aclosing(self._generate(call.ticket, requests, outputs)) as messages:
                    async for message in messages:
                        for update in message:
                            if update.choice == 0 and update.finish_reason:
                                text = [*requests[0].tokens, *progress.outputs[0], *update.tokens]
                                self._placement.answered(call, packed(keys_of_answered(requests[0].sharing, text)))
                            updates.put_nowait(_recorded(update, progress, earlier.get(update.choice)))
            except ReplicaLostError:
                return call.replica
            if progress.outputs and call.replica:  # Its engine has stopped.
                self._placement.exclude(call.replica)
            return call.replica


def _routed(request: Request) -> Routed:
    keys = TextKeys(request.sharing, request.tokens, secrets.token_bytes()).whole()
    sharing = request.sharing
    return Routed(packed(keys), None if sharing.sender.to_the_token else sharing.opening or None)


def _recorded(update: Update, progress: _Progress, earlier: Stats | None) -> Update:
    """Adds the update to `progress`. It returns it with statistics that include the `earlier` replicas' work."""
    progress.losses = 0
    output = progress.outputs[update.choice]
    output += update.tokens
    progress.stats[update.choice] = stats = _total(earlier, update.stats) if earlier else update.stats
    stats.generated = len(output)  # The replica may be further on already.
    if update.over:
        del progress.outputs[update.choice]
    return update._replace(stats=stats)


def _total(earlier: Stats, later: Stats) -> Stats:
    """Reading the text again counts as decoding, since the answer had begun."""
    total = deepcopy(earlier)
    total.steps += later.steps
    total.decode_seconds += later.prefill_seconds + later.decode_seconds
    for name, added in later.by_drafter.items():
        own = total.by_drafter.setdefault(name, DrafterStats())
        own.drafted += added.drafted
        own.accepted += added.accepted
        own.seconds += added.seconds
    return total
