"""JSON bodies: reads a request's within limits on size, time and depth, and writes a response's."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tokenleap.server.errors import ApiError

MAX_BYTES = 4 << 20
MAX_DEPTH = 64
_MAX_SECONDS = 30


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_MAX_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BYTES:
                    raise ApiError(f"the body is larger than the limit of {MAX_BYTES:,} bytes", status=413)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(f"the body did not arrive whole within {_MAX_SECONDS} seconds", status=408) from None
    return bytes(body)


def parse_json(text: str | bytes, path: str = "the body") -> Any:
    too_deep = ApiError(f"{path} is nested deeper than the limit of {MAX_DEPTH}")
    try:
        value = json.loads(text, parse_constant=_reject_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"{path} is not valid JSON: {error!s:.200}") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in nested for item in items]
    if any(isinstance(each, dict | list) for each in level):
        raise too_deep
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ApiError(f"{path} is not valid Unicode: it has half of a surrogate pair") from None
    return value


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")
