"""The routes of the protocols."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from tokenleap.engine.step_thread import EngineStoppedError
from tokenleap.server.access import owner_of
from tokenleap.server.anthropic.body import CountTokensBody, MessageBody
from tokenleap.server.body import json_response
from tokenleap.server.errors import ApiError, Refusal
from tokenleap.server.exchange import Exchanges
from tokenleap.server.llama_cpp.infill import InfillBody
from tokenleap.server.llama_cpp.tokens import DetokenizeBody, TokenizeBody
from tokenleap.server.openai.completion_bodies import ChatBody, TextBody
from tokenleap.server.openai.response_body import ResponseBody
from tokenleap.server.protocol import Served, Settings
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


class _Posted(Response):
    """It reads its request itself, within limits."""

    def __init__(self, exchanges: Exchanges, model: type[Settings]) -> None:
        super().__init__()
        self._exchanges, self._model = exchanges, model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._exchanges.run(self._model, scope, receive, send)


class Routes:
    def __init__(self, served: Served, exchanges: Exchanges, worker: Worker) -> None:
        self._served, self._exchanges, self._worker = served, exchanges, worker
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
        if name in (self._served.name, self._served.model.name):
            return json_response(self._model())
        return Refusal(ApiError(f"this server has only {self._served.name}", status=404, code="model_not_found"))

    async def retrieve_response(self, request: Request, response_id: str) -> Response:
        stored = self._served.store.get(owner_of(request.scope), response_id)
        return Response(stored.response, media_type="application/json") if stored else _no_such_response()

    async def delete_response(self, request: Request, response_id: str) -> Response:
        if not (stored := self._served.store.pop(owner_of(request.scope), response_id)):
            return _no_such_response()
        if stored.on_disk:
            try:
                await self._worker.erase(*stored.on_disk)
            except EngineStoppedError as error:
                return Refusal(error)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    def _model(self) -> dict[str, object]:
        """With OpenAI's fields and Anthropic's, and the context length under each name that clients look for."""
        name, created = self._served.name, datetime.fromtimestamp(self._started, UTC).isoformat()
        lengths = dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), self._served.model.context)
        anthropic = {"type": "model", "display_name": name, "created_at": created}
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenleap",
            **anthropic,
            **lengths,
        }

    def _posting(self, model: type[Settings]) -> Callable[[], Awaitable[Response]]:
        async def post() -> Response:
            return _Posted(self._exchanges, model)

        return post


def _no_such_response() -> Response:
    return Refusal(ApiError("the server has no such response, or has it no longer", status=404))
