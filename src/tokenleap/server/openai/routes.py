"""The routes under /v1."""

import asyncio
import time
from collections.abc import Callable

from fastapi import FastAPI, Request, Response

from tokenleap.engine.input_processor import InputProcessor
from tokenleap.server.body import json_response, parse_json, read_body
from tokenleap.server.errors import ApiError
from tokenleap.server.openai.completion_request import CompletionRequest, read_chat_request, read_text_request
from tokenleap.server.openai.completion_response import CompletionResponse
from tokenleap.server.openai.completion_writer import ChatCompletionWriter, CompletionWriter, TextCompletionWriter
from tokenleap.server.openai.errors import error_response
from tokenleap.server.worker import Worker


def add_openai_routes(app: FastAPI, processor: InputProcessor, worker: Worker) -> None:
    target = processor.target
    model = {"id": target.name, "object": "model", "created": int(time.time()), "owned_by": "tokenleap"}

    async def complete(
        request: Request, read: Callable[[InputProcessor, object], CompletionRequest], writer: type[CompletionWriter]
    ) -> Response:
        try:
            body = await read_body(request)
            worker.check_capacity(1)  # before the work of tokenising
            completion = await asyncio.to_thread(lambda: read(processor, parse_json(body)))
            return CompletionResponse(worker, writer(completion, target))
        except Exception as error:
            return error_response(error)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, read_chat_request, ChatCompletionWriter)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, read_text_request, TextCompletionWriter)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if name == target.name:
            return json_response(model)
        return error_response(ApiError(f"this server has only {target.name}", status=404, code="model_not_found"))
