"""One core, which takes prepared requests and streams their updates. It knows no protocol."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress

from tokenleap.engine.batch_thread import BatchThread, Updates
from tokenleap.engine.core import BatchLimits, EngineCore
from tokenleap.engine.request import Request
from tokenleap.engine.results import Update
from tokenleap.engine.step_thread import EngineStoppedError
from tokenleap.engine.text_model import TextModel
from tokenleap.server.errors import as_api_error
from tokenleap.server.models.holding import Loaded, loaded_core

# Ray's cost is for each message, so a fast replica's tokens travel in groups. Its running choices share this rate.
MESSAGES_PER_SECOND = 50
MAX_HOLD_SECONDS = 0.25


class Replica:
    """The `ticket` of each call is for the router. The front end limits the queue, so nothing is refused here."""

    def __init__(self, core: EngineCore, limits: BatchLimits) -> None:
        core.set_limits(limits)
        self._core, self._thread = core, BatchThread(core)
        self._thread.start()

    async def describe(self, ticket: int) -> tuple[TextModel, Loaded]:
        """With these the front end needs none of the model's files."""
        return self._core.model, loaded_core(self._core)

    async def generate(
        self, ticket: int, requests: Sequence[Request], outputs: Mapping[int, Sequence[int]]
    ) -> AsyncIterator[list[Update]]:
        """Runs the choices in `outputs` on from there. If the engine stops it ends early, and another takes over."""
        with suppress(EngineStoppedError):
            updates, unfinished = await self._thread.submit(requests, None, outputs), len(outputs)
            clock, due = asyncio.get_running_loop().time, 0.0
            try:
                while unfinished:
                    ready = await _gather(updates, unfinished, due)
                    unfinished -= sum(update.over for update in ready)
                    due = clock() + min(max(self._core.num_running, 1) / MESSAGES_PER_SECOND, MAX_HOLD_SECONDS)
                    yield [update._replace(error=update.error and as_api_error(update.error)) for update in ready]
            finally:
                updates.cancel()

    def gauges(self) -> dict[str, float]:
        return self._core.gauges()

    def check_health(self) -> None:
        """Ray calls it, and replaces a replica for which it raises."""
        if failure := self._thread.failure:
            raise failure

    def stop(self) -> None:
        self._thread.stop()


async def _gather(updates: Updates, unfinished: int, due: float) -> list[Update]:
    """At least one update, and all that come before `due` or the last choice's end."""
    ready: list[Update] = []
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            while unfinished:
                if isinstance(update := await updates.get(), Exception):
                    raise update
                ready.append(update)
                unfinished -= update.over
                if len(ready) == 1:
                    timeout.reschedule(due)
    return ready
