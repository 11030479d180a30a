"""Who may call the server, and whose each request is."""

import hashlib
import ipaddress
import json
import re
import secrets
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenleap.server.errors import ApiError, Refusal
from tokenleap.server.options import ServerOptions

_OWNER = "tokenleap.owner"
# Electron, Tauri and VS Code give their own windows these origins. No web page or browser extension can have one.
DESKTOP_ORIGINS = re.compile(r"(app|tauri|vscode-webview)://[^/\s]*|https?://tauri\.localhost")


def owner_of(scope: Scope) -> str:
    """A digest of the request's key, for one that has passed the `KeyCheck`."""
    owner: str = scope[_OWNER]
    return owner


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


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
        if DESKTOP_ORIGINS.fullmatch(origin):
            return None
        return f"requests from the origin {origin!r:.80} are refused; allow it with --allow-origin"


class KeyCheck:
    """A key that is not checked still keeps its sender's text apart from others'."""

    def __init__(self, app: ASGIApp, options: ServerOptions, public_paths: Collection[str]) -> None:
        self._app, self._options, self._public_paths = app, options, public_paths
        self._keys = [key.encode() for key in options.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, keys = self._app, self._keys_in(Headers(scope=scope))
        is_one_person = self._options.single_user and len(self._keys) <= 1
        scope[_OWNER] = hashlib.sha256(json.dumps([] if is_one_person else keys).encode()).hexdigest()
        if scope["path"] in self._public_paths:
            pass
        elif self._keys and not keys:
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key"
            app = Refusal(ApiError(message, status=401, code="invalid_api_key"))
        elif not self._keys and not self._options.no_api_key and not is_loopback(scope["server"][0]):
            # `serve` does not start like this, but where Ray's proxy listens shows only in a request.
            message = "this server has no key, so it answers only on loopback; start it with api_key or no_api_key"
            app = Refusal(ApiError(message, status=403))
        await app(scope, receive, send)

    def _keys_in(self, headers: Headers) -> list[str]:
        """If the server has keys, only a right one counts."""
        authorization = headers.get("authorization", "")
        scheme, _, bearer = authorization.partition(" ")
        sent = [(bearer if scheme.lower() == "bearer" else authorization).strip(), headers.get("x-api-key", "").strip()]
        if not self._keys:
            return sorted({key for key in sent if key})
        return [key for key in sent if any(secrets.compare_digest(key.encode(), known) for known in self._keys)][:1]


def _hostname(host: str) -> str | None:
    try:
        return None if "@" in host else urlsplit(f"//{host}").hostname
    except ValueError:
        return None
