"""Sends answers to their client, whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence

from starlette.types import Receive, Scope, Send

from tokenleap.engine.batch_thread import Updates
from tokenleap.engine.results import Update
from tokenleap.server.body import json_response
from tokenleap.server.errors import ApiError, as_api_error
from tokenleap.server.metrics import Metrics
from tokenleap.server.protocol import ServerEvent, Writer
from tokenleap.server.refusal import Refusal
from tokenleap.server.request_log import record_of

STALL_SECONDS = 30.0
KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Answering:
    """Writes the `updates` of one HTTP request's choices, and counts each choice when it ends."""

    def __init__(self, updates: Updates, writer: Writer, metrics: Metrics, headers: Mapping[str, str]) -> None:
        self._updates, self._writer, self._metrics, self._own_headers = updates, writer, metrics, headers
        self._unfinished = dict(enumerate(writer.answers))
        self._unbegun = set(self._unfinished)
        self._submitted_at = time.monotonic()

    async def send(self, scope: Scope, receive: Receive, send: Send, *, stream: bool) -> None:
        """Cancelling it cancels the choices."""
        record = record_of(scope)
        record.answers = self._writer.answers
        try:
            await (self._stream(scope, send) if stream else self._send_whole(scope, receive, send))
        except TimeoutError:
            record.error = ApiError(f"the client has read nothing for {STALL_SECONDS:g} seconds")
        finally:
            self._updates.cancel()
            for answer in self._unfinished.values():
                self._metrics.record(answer, "error" if record.error and record.error.status >= 500 else "cancelled")

    def _take(self, update: Update | Exception) -> list[ServerEvent]:
        if isinstance(update, Exception):
            raise update
        answer = self._writer.answers[update.choice]
        if update.error:
            self._metrics.record(self._unfinished.pop(update.choice), "error")
            raise update.error
        events = answer.add(update)
        if update.choice in self._unbegun:
            self._unbegun.remove(update.choice)
            self._metrics.first_token_seconds.observe(time.monotonic() - self._submitted_at)
        if update.finish_reason:
            self._metrics.record(self._unfinished.pop(update.choice), update.finish_reason)
        return self._writer.add(update, events)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while self._unfinished:
                self._take(await self._updates.get())
            response = await asyncio.to_thread(lambda: json_response(self._writer.whole(), 200, self._own_headers))
        except Exception as error:
            response = Refusal(error)
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        async def write(events: Sequence[ServerEvent | None], *, more: bool = True) -> None:
            body = "".join(map(_framed, events)).encode()
            async with asyncio.timeout(STALL_SECONDS):
                await send({"type": "http.response.body", "body": body, "more_body": more})
            await asyncio.sleep(0)  # with updates queued, nothing else here yields to the task that sees a disconnect

        headers = {"content-type": "text/event-stream; charset=utf-8", **_STREAM_HEADERS, **self._own_headers}
        encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        writer, clock = self._writer, asyncio.get_running_loop().time
        await write(writer.opening())
        due, ending = clock() + KEEP_ALIVE_SECONDS, None
        while ending is None:
            events: Sequence[ServerEvent | None] = []
            try:
                async with asyncio.timeout_at(due):
                    update = await self._updates.get()
            except TimeoutError:
                events = [writer.keep_alive()]
            else:
                try:
                    events = self._take(update)
                    ending = None if self._unfinished else writer.closing()
                except Exception as error:
                    record_of(scope).error = failure = as_api_error(error)
                    ending = writer.failure(failure)
            if events:  # there are none while a call is being written
                await write(events)
                due = clock() + KEEP_ALIVE_SECONDS
        await write(ending, more=False)


def _framed(event: ServerEvent | None) -> str:
    if event is None:
        return ": keep-alive\n\n"
    name = f"event: {event.name}\n" if event.name else ""
    return f"{name}data: {event.data if isinstance(event.data, str) else json.dumps(event.data)}\n\n"
