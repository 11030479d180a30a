"""Builds the ASGI application: the batch and its worker, the routes, and the middleware around them."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tokenleap.engine.batch import Batch
from tokenleap.engine.engine import Engine, parts_of
from tokenleap.engine.input_processor import InputProcessor
from tokenleap.server.body import json_response
from tokenleap.server.errors import ApiError
from tokenleap.server.metrics import Metrics
from tokenleap.server.middleware import ApiKeyCheck, CountResponses, HostOriginCheck
from tokenleap.server.openai.errors import error_body
from tokenleap.server.openai.routes import add_openai_routes
from tokenleap.server.options import ServerOptions
from tokenleap.server.worker import Worker

_PAGE_FILES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
_MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build_app(engine: Engine, options: ServerOptions) -> tuple[ASGIApp, Worker]:
    """Once the worker is started, nothing else may use the engine."""
    processor, loop = parts_of(engine)
    if options.cache_gb:
        loop.ctx.caches.budget.limit = options.cache_gb * 1e9
    elif options.cache_gb == 0:
        loop.ctx.caches.in_memory = False
    batch = Batch(loop, options.parallel, isolate=options.isolate)
    metrics = Metrics(batch, loop)
    worker = Worker(batch, options.parallel + options.queue, metrics)

    app: ASGIApp = _routes(processor, worker, metrics)
    if options.api_key is not None:
        app = ApiKeyCheck(app, options.api_key, public_paths={*_PAGE_FILES, "/health"})
    if options.allowed_origins:
        app = CORSMiddleware(app, options.allowed_origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])
    return CountResponses(HostOriginCheck(app, options), metrics), worker


def _routes(processor: InputProcessor, worker: Worker, metrics: Metrics) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    add_openai_routes(app, processor, worker)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(request: Request) -> Response:
        name = _PAGE_FILES[request.scope["path"]]
        content = (files("tokenleap.server") / "static" / name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    for path in _PAGE_FILES:
        app.add_route(path, page)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        api_error = ApiError(f"{error.detail}: {request.method} {request.scope['path']:.80}", status=error.status_code)
        return json_response(error_body(api_error), api_error.status, error.headers)

    return app
