"""The routes of the protocols, and the way of a request from its body to the worker."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from urllib.parse import quote

from fastapi import FastAPI, Request, Response

from tokenleap.chat.preparation import Prepared, prepare
from tokenleap.engine.grammar import grammar_error
from tokenleap.reporting import log
from tokenleap.server.answering import Answering
from tokenleap.server.anthropic.body import CountTokensBody, MessageBody
from tokenleap.server.body import json_response, parse_json, read_body
from tokenleap.server.errors import ApiError
from tokenleap.server.grammar_trial import GrammarTrial
from tokenleap.server.llama_cpp.infill import InfillBody
from tokenleap.server.llama_cpp.tokens import DetokenizeBody, TokenizeBody
from tokenleap.server.openai.completion_bodies import ChatBody, TextBody
from tokenleap.server.openai.response_body import ResponseBody
from tokenleap.server.options import ServerOptions
from tokenleap.server.protocol import GenerationBody, QueryBody, Served, Settings, unsupported
from tokenleap.server.refusal import Refusal
from tokenleap.server.worker import Worker

BODIES: dict[str, type[Settings]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": TextBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": MessageBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/infill": InfillBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
IGNORED_HEADER, WARNING_HEADER = "X-Tokenleap-Ignored", "X-Tokenleap-Warning"
_MAX_HEADER = 2000  # characters
_MAX_NOTES = 1024  # that are logged; a client can make up any number


class Routes:
    def __init__(self, served: Served, worker: Worker, options: ServerOptions) -> None:
        self._served, self._worker, self._strict = served, worker, options.strict
        self._sampling = replace(served.processor.sampling, **options.sampling)
        self._trial = GrammarTrial()
        worker.on_stop.append(self._trial.close)
        # Every thread that runs Python takes turns with the worker, so few do. Only grammars wait for a trial.
        self._preparing, self._trying = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._noted: set[str] = set()
        self._started = int(time.time())

    def add_to(self, app: FastAPI) -> None:
        """Each route is there with /v1 and without."""

        def add(method: str, path: str, endpoint: Callable[..., Awaitable[Response]], **described: object) -> None:
            other = path.removeprefix("/v1") if path.startswith("/v1") else f"/v1{path}"
            app.add_api_route(path, endpoint, methods=[method], openapi_extra=described)
            app.add_api_route(other, endpoint, methods=[method], include_in_schema=False)

        for path, model in BODIES.items():
            content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}
            add("POST", path, self._posting(model), summary=path, requestBody={"required": True, "content": content})
        add("GET", "/v1/models", self.list_models)
        add("GET", "/v1/models/{name:path}", self.retrieve_model)
        add("GET", "/v1/responses/{response_id}", self.retrieve_response)
        add("DELETE", "/v1/responses/{response_id}", self.delete_response)

    async def list_models(self) -> Response:
        name = self._served.name
        return json_response(
            {"object": "list", "data": [self._model()], "has_more": False, "first_id": name, "last_id": name}
        )

    async def retrieve_model(self, name: str) -> Response:
        if name in (self._served.name, self._served.processor.target.name):
            return json_response(self._model())
        return Refusal(ApiError(f"this server has only {self._served.name}", status=404, code="model_not_found"))

    async def retrieve_response(self, response_id: str) -> Response:
        stored = self._served.store.get(response_id)
        return json_response(stored.response) if stored else _no_such_response()

    async def delete_response(self, response_id: str) -> Response:
        deleted = {"id": response_id, "object": "response", "deleted": True}
        return json_response(deleted) if self._served.store.delete(response_id) else _no_such_response()

    def _model(self) -> dict[str, object]:
        """With OpenAI's fields and Anthropic's, and the context length under each name that clients look for."""
        name, created = self._served.name, datetime.fromtimestamp(self._started, UTC).isoformat()
        lengths = dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), self._served.processor.context)
        anthropic = {"type": "model", "display_name": name, "created_at": created}
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenleap",
            **anthropic,
            **lengths,
        }

    def _posting(self, model: type[Settings]) -> Callable[[Request], Awaitable[Response]]:
        async def post(request: Request) -> Response:
            try:
                return await self._respond(model, await read_body(request))
            except Exception as error:
                return Refusal(error)

        return post

    async def _respond(self, model: type[Settings], data: bytes) -> Response:
        run, served = asyncio.get_running_loop().run_in_executor, self._served
        if not issubclass(model, QueryBody):
            self._worker.check_capacity()  # before the work of tokenising
        body, ignored = await run(self._preparing, self._read, model, data)
        if isinstance(body, QueryBody):
            reply, headers = body.reply, self._notes(ignored, [])
            return await run(self._preparing, lambda: json_response(reply(served), 200, headers))
        assert isinstance(body, GenerationBody)
        prepared = await run(self._preparing, self._prepare, body)
        if source := prepared.grammar.source:
            if (complaint := self._trial.known(source)) is None:
                complaint = await run(self._trying, self._trial.complaint, source)
            if complaint:
                raise grammar_error(complaint)
        write = body.writer
        writer = await run(self._preparing, lambda: write(prepared.answers(self._sampling), served))
        return Answering(self._worker, writer, self._notes(ignored, prepared.grammar.warnings), stream=body.stream)

    def _read(self, model: type[Settings], data: bytes) -> tuple[Settings, list[str]]:
        body = model.read(parse_json(data))
        ignored = list(dict.fromkeys(body.ignored()))
        if ignored and self._strict:
            raise unsupported(ignored[0])
        return body, ignored

    def _prepare(self, body: GenerationBody) -> Prepared:
        return prepare(self._served.processor, body.request(self._served), strict=self._strict)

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


def _no_such_response() -> Response:
    return Refusal(ApiError("the server has no such response, or has it no longer", status=404))
