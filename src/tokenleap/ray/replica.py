"""One engine, which takes requests as tokens and streams their progress. It knows no protocol."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NamedTuple

from tokenleap.api.engine import Engine, parts_of
from tokenleap.checkpoints.text import load_text
from tokenleap.engine.batch_thread import BatchThread
from tokenleap.engine.prompts import TextModel
from tokenleap.ray.messages import Progress, RequestState, restored
from tokenleap.server.errors import as_api_error
from tokenleap.server.metrics import read_gauges
from tokenleap.server.options import ServerOptions
from tokenleap.server.worker import serving_batch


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
        try:
            while unfinished:
                ready = [await updates.get()]
                ready += [updates.get_nowait() for _ in range(updates.qsize())]  # Ray's cost is for each message
                if self._thread.failure:
                    return
                message = []
                for update in ready:
                    request, first = requests[update.choice], update.choice not in begun
                    begun.add(update.choice)
                    unfinished -= bool(update.finish_reason or update.error)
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
