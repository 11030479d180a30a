"""Binds the port, and serves until told to stop."""

import ipaddress
import os
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from tokenleap.engine.engine import Engine
from tokenleap.errors import OptionError
from tokenleap.reporting import log
from tokenleap.server.app import build_app
from tokenleap.server.options import ServerOptions

_DRAIN_SECONDS = 120


def serve(load: Callable[[], Engine], settings: ServerOptions) -> None:
    """The port is bound first, so that a wrong one is known before a long download."""
    with bind(settings) as listener:
        host, port = listener.getsockname()[:2]
        if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
            log.warning("anyone who can reach %s can use the model; set --api-key", host)
        app, worker = build_app(load(), settings)
        server = http_server(app)

        def drain(number: int, frame: object) -> None:
            server.should_exit = True

        # uvicorn has its own handler while it runs, and then sends the signal again. A drained server exits with 0.
        signal.signal(signal.SIGTERM, drain)
        listener.listen()
        log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        worker.start()
        try:
            server.run([listener])
        finally:
            worker.stop()


def http_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS
    )
    return uvicorn.Server(config)


def bind(settings: ServerOptions) -> socket.socket:
    listener = None
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)  # asyncio sends without delay only if the protocol is named
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Left to grow, the buffer would take minutes of an answer before a client that does not read was noticed.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        place = f"{settings.host} port {settings.port}"
        raise OptionError(f"cannot listen on {place} ({error}); choose another --host or --port") from None
    return listener
