"""Builds the ASGI application: the routes over a worker, and the middleware around them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tokenleap.engine.core import EngineCore
from tokenleap.engine.text_model import TextModel
from tokenleap.server.access import DESKTOP_ORIGINS, HostOriginCheck, KeyCheck
from tokenleap.server.body import json_response
from tokenleap.server.errors import ApiError, Refusal, as_api_error
from tokenleap.server.exchange import IGNORED_HEADER, WARNING_HEADER, Exchanges
from tokenleap.server.metrics import Metrics
from tokenleap.server.options import ServerOptions
from tokenleap.server.protocol import Served
from tokenleap.server.request_log import RequestLog
from tokenleap.server.routes import BODIES, Routes
from tokenleap.server.store import ResponseStore
from tokenleap.server.worker import LocalWorker, Worker

_PAGE_FILES = {"/": "index.html"} | {
    f"/{name}": name for name in ("page.css", "page.js", "answer.js", "chats.js", "markdown.js")
}
_MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@contextmanager
def local_app(core: EngineCore, options: ServerOptions) -> Iterator[ASGIApp]:
    """Runs the core on a thread of its own until the block ends. Nothing else may use it meanwhile."""
    core.set_limits(options.limits)
    worker = LocalWorker(core)
    worker.start()
    try:
        with app_over(worker, core.model, Metrics(lambda: {"": core.gauges()}), options) as app:
            yield app
    finally:
        worker.stop()


@contextmanager
def app_over(worker: Worker, model: TextModel, metrics: Metrics, options: ServerOptions) -> Iterator[ASGIApp]:
    store = ResponseStore(0) if options.isolate else ResponseStore()
    model = replace(model, sampling=replace(model.sampling, **options.sampling))
    served = Served(options.alias or model.name, model, store, options.single_user, worker.can_erase)
    api = _own_routes(worker, metrics)
    exchanges = Exchanges(served, worker, metrics, options)
    Routes(served, exchanges, worker).add_to(api)

    app: ASGIApp = KeyCheck(api, options, public_paths={*_PAGE_FILES, "/health"})
    app = CORSMiddleware(
        app,
        options.allowed_origins,
        allow_methods=["GET", "HEAD", "POST", "DELETE"],
        allow_headers=["*"],
        allow_origin_regex=DESKTOP_ORIGINS.pattern,
        expose_headers=["Retry-After", IGNORED_HEADER, WARNING_HEADER],
    )
    with closing(exchanges):
        yield RequestLog(HostOriginCheck(app, options), metrics)


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The routes read their bodies themselves, within limits, so FastAPI does not know of the models."""
        description = super().openapi()
        if "ChatBody" not in (schemas := description.setdefault("components", {}).setdefault("schemas", {})):
            models = [(model, "validation") for model in BODIES.values()]
            schemas |= models_json_schema(models, ref_template="#/components/schemas/{model}")[1]["$defs"]  # type: ignore[arg-type]
        return description


def _own_routes(worker: Worker, metrics: Metrics) -> FastAPI:
    # The pages that show the description would load scripts from other hosts.
    app = _Api(title="tokenleap", version=version("tokenleap"), docs_url=None, redoc_url=None, redirect_slashes=False)

    @app.get("/health")
    async def health() -> Response:
        if worker.failure:
            failure = as_api_error(worker.failure)
            return json_response({"status": "failed", "error": str(failure)}, failure.status)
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
        message = f"{error.detail}: {request.method} {request.scope['path']:.80}"
        refusal = ApiError(message, status=error.status_code)
        if error.status_code == 404:
            routes = [f"{way.upper()} {path}" for path, ways in app.openapi()["paths"].items() for way in ways]
            refusal = ApiError(f"{message}. The routes are {', '.join(routes)} and GET /openapi.json", status=404)
        refusal.headers |= error.headers or {}
        refusal.for_log = error.detail
        return Refusal(refusal)

    return app
