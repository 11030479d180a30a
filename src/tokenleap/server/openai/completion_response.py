"""Sends a completion to its client, whole or as server-sent events, and cancels it if the client leaves."""

import asyncio
import json

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tokenleap.reporting import log
from tokenleap.server.body import json_response
from tokenleap.server.errors import as_api_error
from tokenleap.server.openai.completion_writer import CompletionWriter
from tokenleap.server.openai.errors import error_body, error_response
from tokenleap.server.worker import Update, Worker

STALL_SECONDS = 30.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class CompletionResponse(Response):
    """Making one submits its requests to the worker, which raises a 429 if the queue is full."""

    def __init__(self, worker: Worker, writer: CompletionWriter) -> None:
        super().__init__()
        self._worker = worker
        self._writer = writer
        self._updates: asyncio.Queue[Update] = worker.submit(writer.completion.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = self._stream(send) if self._writer.completion.stream else self._send_whole(scope, receive, send)
        tasks = [asyncio.create_task(answering), asyncio.create_task(_wait_for_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except TimeoutError:
            log.warning("dropping a client that has read nothing for %g seconds", STALL_SECONDS)
        except OSError:
            pass  # the client has left
        finally:
            self._worker.cancel(self._writer.completion.requests)
            for task in tasks:
                task.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while not self._writer.done:
                self._writer.add(await self._updates.get())
            response = json_response(self._writer.whole())
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        writer = self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        final_events = []
        while not writer.done:
            update = await self._updates.get()
            try:
                chunk = writer.add(update)
            except Exception as error:
                final_events.append(error_body(as_api_error(error)))
                break
            async with asyncio.timeout(STALL_SECONDS):
                await send(_events([json.dumps(chunk)], more=True))
            await asyncio.sleep(0)  # with updates queued, nothing else here yields to the task that sees a disconnect
        if writer.completion.include_usage and not final_events:
            final_events.append(writer.usage_chunk())
        async with asyncio.timeout(STALL_SECONDS):
            await send(_events([*map(json.dumps, final_events), "[DONE]"], more=False))


def _events(lines: list[str], *, more: bool) -> Message:
    body = "".join(f"data: {line}\n\n" for line in lines)
    return {"type": "http.response.body", "body": body.encode(), "more_body": more}


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
