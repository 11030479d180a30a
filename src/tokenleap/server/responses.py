"""Sends a completion to its client, and frees its slots as soon as that client is gone."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tokenleap.reporting import log
from tokenleap.server.errors import api_error
from tokenleap.server.replies import Reply
from tokenleap.server.worker import Update, Worker

STALL_SECONDS = 30.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    refusal = api_error(error)
    return json_response(refusal.body, refusal.status, refusal.headers)


class CompletionResponse(Response):
    def __init__(self, worker: Worker, reply: Reply) -> None:
        super().__init__()
        self._worker = worker
        self._reply = reply
        self._updates: asyncio.Queue[Update] = worker.submit(reply.order.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = self._stream(send) if self._reply.order.stream else self._send_whole(scope, receive, send)
        tasks = [asyncio.create_task(answering), asyncio.create_task(_disconnection(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except TimeoutError:
            log.warning("dropping a client that has read nothing for %g seconds", STALL_SECONDS)
        except OSError:
            pass  # the client has left
        finally:
            self._worker.cancel(self._reply.order.requests)
            for task in tasks:
                task.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while not self._reply.done:
                self._reply.take(await self._updates.get())
            response = json_response(self._reply.whole())
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        reply = self._reply
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = []
        while not reply.done:
            update = await self._updates.get()
            try:
                chunk = reply.take(update)
            except Exception as error:
                ending.append(api_error(error).body)
                break
            async with asyncio.timeout(STALL_SECONDS):
                await send(_events([json.dumps(chunk)], more=True))
            await asyncio.sleep(0)  # with updates queued, nothing else here would let a lost connection be noticed
        if reply.order.with_usage and not ending:
            ending.append(reply.usage_chunk())
        async with asyncio.timeout(STALL_SECONDS):
            await send(_events([*map(json.dumps, ending), "[DONE]"], more=False))


def _events(lines: list[str], *, more: bool) -> Message:
    body = "".join(f"data: {line}\n\n" for line in lines)
    return {"type": "http.response.body", "body": body.encode(), "more_body": more}


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
