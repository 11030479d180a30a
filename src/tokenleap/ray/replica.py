"""One engine, which takes requests as tokens and streams their progress. It knows no protocol."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tokenleap.api.engine import Engine, parts_of
from tokenleap.checkpoints.text import load_text
from tokenleap.engine.batch_thread import BatchThread, Update
from tokenleap.engine.prompts import TextModel
from tokenleap.ray.messages import Progress, RequestState, restored
from tokenleap.server.errors import as_api_error
from tokenleap.server.metrics import read_gauges
from tokenleap.server.options import ServerOptions
from tokenleap.server.worker import serving_batch

# Ray's cost is for each message, so a fast replica's tokens travel in groups. Its running choices share this rate.
MESSAGES_PER_SECOND = 50
MAX_HOLD_SECONDS = 0.25


class Description(NamedTuple):
    """The arguments of an `InputProcessor`. With them the front end needs none of the model's files."""

    model: TextModel
    context: int
    needs_snapshots: bool


class Replica:
    """The `ticket` of each call is for the router. The front end limits the queue, so nothing is refused here."""

    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._processor, self._loop = parts_of(engine)
        self._batch = serving_batch(self._loop, options)
        self._thread = BatchThread(self._batch)
        self._thread.start()

    async def describe(self, ticket: int) -> Description:
        processor, template = self._processor, self._processor.target.template
        # A template that has been used holds compiled code, which cannot be sent.
        tokenizer, unused = await asyncio.to_thread(
            load_text, self._loop.ctx.target.checkpoint, template.source if template else ""
        )
        model = replace(processor.target, tokenizer=tokenizer, template=unused)
        return Description(model, processor.context, processor.needs_snapshots)

    async def generate(self, ticket: int, states: list[RequestState]) -> AsyncIterator[list[Progress]]:
        """It ends early if the engine has stopped, so that another replica takes over."""
        if any(state.grammar or state.output for state in states):
            requests = await asyncio.to_thread(restored, self._processor, states)
        else:
            requests = restored(self._processor, states)
        if self._thread.failure:
            return
        updates, unfinished, begun = self._thread.submit(requests), len(requests), set[int]()
        clock, due = asyncio.get_running_loop().time, 0.0
        try:
            while unfinished:
                ready, unfinished = await _gather(updates, unfinished, due)
                if self._thread.failure:
                    return
                due = clock() + min(max(len(self._batch.running), 1) / MESSAGES_PER_SECOND, MAX_HOLD_SECONDS)
                message = []
                for update in ready:
                    request, first = requests[update.choice], update.choice not in begun
                    begun.add(update.choice)
                    message.append(
                        Progress(
                            update._replace(error=update.error and as_api_error(update.error)),
                            request.stats,
                            request.stop_string if update.finish_reason else None,
                            request.prompt_logprobs if first else None,
                        )
                    )
                yield message
        finally:
            self._thread.cancel(requests)

    def gauges(self) -> dict[str, float]:
        return read_gauges(self._batch, self._loop)

    def check_health(self) -> None:
        """Ray calls it, and replaces a replica for which it raises."""
        if failure := self._thread.failure:
            raise failure

    def stop(self) -> None:
        self._thread.stop()


async def _gather(updates: asyncio.Queue[Update], unfinished: int, due: float) -> tuple[list[Update], int]:
    """At least one update, and all that come before `due` or the last choice's end. Also the choices still to end."""
    ready: list[Update] = []
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            while unfinished:
                ready.append(update := await updates.get())
                unfinished -= bool(update.finish_reason or update.error)
                if len(ready) == 1:
                    timeout.reschedule(due)
    return ready, unfinished
