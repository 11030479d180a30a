"""ASGI middleware around every route."""

import secrets
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenleap.server.errors import ApiError
from tokenleap.server.options import ServerOptions
from tokenleap.server.refusal import Refusal


class HostOriginCheck:
    """Rejects a foreign Host or Origin, since any web page can make its visitor's browser call localhost."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._hosts = {name.lower() for name in ("localhost", "127.0.0.1", "::1", options.host, *options.allowed_hosts)}
        self._origins = options.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._reason_to_reject(scope)
        app = Refusal(ApiError(reason, status=403)) if reason else self._app
        await app(scope, receive, send)

    def _reason_to_reject(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        own_address = scope["server"][0].removeprefix("::ffff:")
        if "*" not in self._hosts and _hostname(host) not in {*self._hosts, own_address}:
            return f"the Host {host!r:.80} is not this server's; allow it with --allow-host"
        if origin is None or origin in (f"http://{host}", f"https://{host}") or {"*", origin} & {*self._origins}:
            return None
        return f"requests from the origin {origin!r:.80} are refused; allow it with --allow-origin"


class ApiKeyCheck:
    def __init__(self, app: ASGIApp, key: str, public_paths: Collection[str]) -> None:
        self._app = app
        self._key = key.encode()
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        authorised = any(secrets.compare_digest(key.strip().encode(), self._key) for key in given)
        app = self._app
        if not authorised and scope["path"] not in self._public_paths:
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key"
            app = Refusal(ApiError(message, status=401, code="invalid_api_key"))
        await app(scope, receive, send)


def _hostname(host: str) -> str | None:
    try:
        return None if "@" in host else urlsplit(f"//{host}").hostname
    except ValueError:
        return None
