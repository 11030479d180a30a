"""The routes, and what stands behind them."""

import asyncio
import time
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tokenleap.engine.batch import Batch
from tokenleap.engine.engine import Engine, parts_of
from tokenleap.engine.input_processor import InputProcessor
from tokenleap.engine.prefix_cache.pool import PrefixCache
from tokenleap.server.body import parse_json, read_body
from tokenleap.server.errors import ApiError
from tokenleap.server.guards import PAGE, Gate, KeyCheck
from tokenleap.server.metrics import Metrics
from tokenleap.server.options import ServerOptions
from tokenleap.server.orders import CompletionRequest, chat_order, text_order
from tokenleap.server.replies import ChatReply, Reply, TextReply
from tokenleap.server.responses import CompletionResponse, error_response, json_response
from tokenleap.server.worker import Worker

_SPARE_SEQUENCES = 8  # for conversations that rest while `parallel` others run
_MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build_app(engine: Engine, settings: ServerOptions) -> tuple[ASGIApp, Worker]:
    """The worker takes the engine over, once it is started."""
    processor, loop = parts_of(engine)
    pool = PrefixCache(loop, settings.parallel + _SPARE_SEQUENCES, settings.cache_bytes)
    batch = Batch(loop, pool, settings.parallel, isolate=settings.isolate)
    metrics = Metrics(batch, pool)
    worker = Worker(batch, settings.parallel + settings.queue, metrics)

    app: ASGIApp = _routes(processor, worker, metrics)
    if settings.api_key is not None:
        app = KeyCheck(app, settings.api_key)
    if settings.allowed_origins:
        app = CORSMiddleware(app, settings.allowed_origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])
    return Gate(app, settings, metrics), worker


def _routes(processor: InputProcessor, worker: Worker, metrics: Metrics) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    target = processor.target
    model: dict[str, Any] = {"id": target.name, "object": "model", "created": int(time.time()), "owned_by": "tokenleap"}

    async def complete(
        request: Request, read: Callable[[InputProcessor, object], CompletionRequest], reply: type[Reply]
    ) -> Response:
        try:
            body = await read_body(request)
            worker.check_room(1)
            order = await asyncio.to_thread(lambda: read(processor, parse_json(body)))
            return CompletionResponse(worker, reply(order, target))
        except Exception as error:
            return error_response(error)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, chat_order, ChatReply)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, text_order, TextReply)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name == target.name:
            return json_response(model)
        return error_response(ApiError(f"this server has only {target.name}", status=404, code="model_not_found"))

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def measurements() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(request: Request) -> Response:
        name = PAGE[request.scope["path"]]
        content = (files("tokenleap.server") / "static" / name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    for path in PAGE:
        app.add_route(path, page)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        refusal = ApiError(f"{error.detail}: {request.method} {request.scope['path']:.80}", status=error.status_code)
        return json_response(refusal.body, refusal.status, error.headers)

    return app
