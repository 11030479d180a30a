"""Sends answers to their client, whole or as server-sent events, and cancels them if the client leaves."""

import asyncio
import json
from collections.abc import Mapping, Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenleap.engine.batch_thread import Update
from tokenleap.server.body import json_response
from tokenleap.server.errors import ApiError, as_api_error
from tokenleap.server.protocol import ServerEvent, Writer
from tokenleap.server.refusal import Refusal
from tokenleap.server.request_log import record_of
from tokenleap.server.worker import Worker

STALL_SECONDS = 30.0
KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Answering(Response):
    """Making one submits its requests to the worker, which raises a 429 if the queue is full."""

    def __init__(self, worker: Worker, writer: Writer, headers: Mapping[str, str], *, stream: bool) -> None:
        super().__init__()
        self._worker, self._writer, self._own_headers, self._streaming = worker, writer, headers, stream
        self._requests = [answer.request for answer in writer.answers]
        self._num_unfinished = len(self._requests)
        self._updates: asyncio.Queue[Update] = worker.submit(self._requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        record.answers = self._writer.answers
        answering = self._stream(scope, send) if self._streaming else self._send_whole(scope, receive, send)
        tasks = [asyncio.create_task(answering), asyncio.create_task(_wait_for_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except TimeoutError:
            record.error = ApiError(f"the client has read nothing for {STALL_SECONDS:g} seconds")
        except OSError:
            pass  # the client has left
        finally:
            self._worker.cancel(self._requests)
            for task in tasks:
                task.cancel()

    def _take(self, update: Update) -> list[ServerEvent]:
        if update.error:
            raise update.error
        self._num_unfinished -= update.finish_reason is not None
        answer = self._writer.answers[update.choice]
        return self._writer.add(update, answer.push(update.step.text, len(update.step.tokens), update.finish_reason))

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while self._num_unfinished:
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
                    ending = None if self._num_unfinished else writer.closing()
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


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
