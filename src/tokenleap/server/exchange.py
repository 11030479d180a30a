"""The way of one HTTP request from its body to its answer. At any stage, it ends when its client leaves."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import quote

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from tokenleap.chat.limits import ContextError
from tokenleap.chat.preparation import Prepared, prepare
from tokenleap.engine.grammar import grammar_error
from tokenleap.reporting import log
from tokenleap.server.access import owner_of
from tokenleap.server.answering import Answering, whole_stream
from tokenleap.server.body import count_tools, json_response, parse_json, read_body
from tokenleap.server.errors import LOGGED_ERROR, ApiError, Refusal, as_api_error
from tokenleap.server.grammar_trial import GrammarTrial
from tokenleap.server.metrics import Metrics
from tokenleap.server.options import ServerOptions
from tokenleap.server.protocol import GenerationBody, QueryBody, Served, Settings, Writer, unsupported
from tokenleap.server.worker import Worker

IGNORED_HEADER, WARNING_HEADER = "X-Tokenleap-Ignored", "X-Tokenleap-Warning"
_MAX_HEADER = 2000  # characters
_MAX_NOTES = 1024  # A client can make up any number, so only this many are logged.
_SMALL_BODY = 1 << 14  # bytes


class Exchanges:
    def __init__(self, served: Served, worker: Worker, metrics: Metrics, options: ServerOptions) -> None:
        self._served, self._worker, self._metrics, self._options = served, worker, metrics, options
        self._trial = GrammarTrial()
        # Every thread that runs Python takes turns with the worker, so few do.
        # A small body never waits for a large one.
        self._for_small, self._for_large = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._present = Counter[type[Settings]]()
        self._noted: set[str] = set()

    def close(self) -> None:
        self._trial.close()
        for executor in (self._for_small, self._for_large):
            executor.shutdown(wait=False, cancel_futures=True)

    async def run(self, model: type[Settings], scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await read_body(Request(scope, receive))
        except ApiError as error:
            return await Refusal(error)(scope, receive, send)
        work = (self._respond(model, data, scope, receive, send), _wait_for_disconnect(receive))
        tasks = [asyncio.create_task(each) for each in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with suppress(OSError):  # The client has left.
                done.pop().result()
        finally:
            for task in tasks:
                task.cancel()  # That also withdraws work which an executor has not begun.
        await asyncio.wait(tasks)
        return None

    async def _respond(self, model: type[Settings], data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        run, served = asyncio.get_running_loop().run_in_executor, replace(self._served, owner=owner_of(scope))
        executor = self._for_small if len(data) <= _SMALL_BODY else self._for_large
        try:
            with self._holding_a_place(QueryBody if issubclass(model, QueryBody) else GenerationBody):
                body, ignored = await run(executor, self._read, model, data)
                if isinstance(body, QueryBody):
                    reply, headers = body.reply, self._notes(ignored, [])
                    response = await run(executor, lambda: json_response(reply(served), 200, headers))
                    return await response(scope, receive, send)
                assert isinstance(body, GenerationBody)
                try:
                    answering = await self._submit(body, served, ignored, executor)
                except ContextError as error:
                    if not (events := body.overflow_events(as_api_error(error), served)):
                        raise
                    scope[LOGGED_ERROR] = as_api_error(error)
                    return await whole_stream(events)(scope, receive, send)
                return await answering.send(scope, receive, send, stream=body.stream)
        except OSError:
            raise
        except Exception as error:
            await Refusal(error)(scope, receive, send)

    @contextmanager
    def _holding_a_place(self, kind: type[Settings]) -> Iterator[None]:
        """A request counts once, however many choices it has, and from before it is parsed."""
        capacity = (self._options.parallel + self._options.queue) * self._worker.num_cores
        if self._present[kind] >= capacity:
            message = f"the server holds {self._present[kind]} requests, and its limit is {capacity}; try again shortly"
            raise ApiError(message, status=429, code="queue_full")
        self._present[kind] += 1
        try:
            yield
        finally:
            self._present[kind] -= 1

    async def _submit(self, body: GenerationBody, served: Served, ignored: list[str], executor: Executor) -> Answering:
        run = asyncio.get_running_loop().run_in_executor
        prepared, writer = await run(executor, self._prepare, body, served)
        for sender, source in {(each.sharing.sender, each.grammar) for each in prepared.requests if each.grammar}:
            if complaint := await self._trial.complaint(source, sender.scope):
                raise grammar_error(complaint)
        headers = self._notes(ignored, list(prepared.warnings))
        return Answering(await self._worker.submit(prepared.requests, executor), writer, self._metrics, headers)

    def _read(self, model: type[Settings], data: bytes) -> tuple[Settings, list[str]]:
        count_tools(value := parse_json(data))
        body = model.read(value)
        ignored = list(dict.fromkeys(body.ignored()))
        if ignored and self._options.strict:
            raise unsupported(ignored[0])
        return body, ignored

    def _prepare(self, body: GenerationBody, served: Served) -> tuple[Prepared, Writer]:
        prepared = prepare(served.model, body.request(served), strict=self._options.strict)
        return prepared, body.writer(prepared.answers(), served)

    def _notes(self, ignored: list[str], warnings: list[str]) -> dict[str, str]:
        """Logs those that are new, and returns the headers that tell the client."""
        names = [quote(name) for name in ignored[:64]]
        texts = [quote(warning, safe=" ':,^") for warning in warnings[:64]]
        for note in (*(f"ignoring the field {name}, which is not supported" for name in names), *texts):
            if note not in self._noted and len(self._noted) < _MAX_NOTES:
                self._noted.add(note)
                log.warning("%s", note)
        headers = {IGNORED_HEADER: ", ".join(names), WARNING_HEADER: "; ".join(texts)}
        return {name: value[:_MAX_HEADER].strip() for name, value in headers.items() if value}


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
