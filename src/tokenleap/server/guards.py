"""Decides who may talk to the server. Any web page can make its visitor's browser send requests to localhost."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenleap.server.errors import ApiError
from tokenleap.server.metrics import Metrics
from tokenleap.server.options import ServerOptions
from tokenleap.server.responses import error_response

PAGE = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
_OPEN_PATHS = {*PAGE, "/health"}


class Gate:
    """Checks the Host and Origin headers. It sees every response, so it counts them too."""

    def __init__(self, app: ASGIApp, settings: ServerOptions, metrics: Metrics) -> None:
        self._app = app
        self._hosts = {name.lower() for name in ("localhost", "127.0.0.1", "::1", settings.host)}
        self._hosts |= {name.lower() for name in settings.allowed_hosts}
        self._origins = settings.allowed_origins
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        refusal = self._refusal(scope)
        app = error_response(ApiError(refusal, status=403)) if refusal else self._app
        await app(scope, receive, counting)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        own_address = scope["server"][0].removeprefix("::ffff:")
        if "*" not in self._hosts and _name_in(host) not in {*self._hosts, own_address}:
            return f"the Host {host!r:.80} is not this server's; allow it with --allow-host"
        if origin is None or origin in (f"http://{host}", f"https://{host}") or {"*", origin} & {*self._origins}:
            return None
        return f"requests from the origin {origin!r:.80} are refused; allow it with --allow-origin"


class KeyCheck:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), self._key)
        app = self._app
        if not known and scope["path"] not in _OPEN_PATHS:
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            app = error_response(ApiError(message, status=401, code="invalid_api_key"))
        await app(scope, receive, send)


def _name_in(host: str) -> str | None:
    try:
        return None if "@" in host else urlsplit(f"//{host}").hostname
    except ValueError:
        return None
