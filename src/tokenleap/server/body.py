"""JSON bodies: reads a request's within limits on size, time, depth and number, and writes a response's."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tokenleap.server.errors import ApiError

MAX_BYTES = 4 << 20
MAX_DEPTH = 64
MAX_OBJECTS = 1 << 16  # Each takes about 2 kB and 20 microseconds to check.
MAX_TOOLS = 1024
_MAX_SECONDS = 30


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_MAX_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise ApiError(f"the body is larger than the limit of {max_bytes:,} bytes", status=413)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(f"the body did not arrive whole within {_MAX_SECONDS} seconds", status=408) from None
    return bytes(body)


def parse_json(text: bytes) -> Any:
    too_deep = ApiError(f"the body is nested deeper than the limit of {MAX_DEPTH}")
    num_objects = count(1)

    def counted(value: dict[str, Any]) -> dict[str, Any]:
        if next(num_objects) > MAX_OBJECTS:
            limits = f"the limit of {MAX_OBJECTS:,} objects, of which tools have a limit of {MAX_TOOLS:,}"
            raise ApiError(f"the body has more than {limits}")
        return value

    try:
        value = json.loads(text, object_hook=counted, parse_constant=_reject_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error!s:.200}") from None
    if sum(1 for _ in _levels(value)) > MAX_DEPTH:
        raise too_deep
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ApiError("the body is not valid Unicode: it has half of a surrogate pair") from None
    return value


def count_tools(body: Any) -> None:
    """Refuses too many before any is checked, wherever a protocol lets them stand."""
    if not isinstance(body, dict):
        return
    holders, num_tools = [body, *(items if isinstance(items := body.get("input"), list) else ())], 0
    while holders:
        lists = (each["tools"] for each in holders if isinstance(each, dict) and isinstance(each.get("tools"), list))
        holders = [tool for tools in lists for tool in tools]
        num_tools += sum(not isinstance(tool, dict) or tool.get("type") != "namespace" for tool in holders)
    if num_tools > MAX_TOOLS:
        raise ApiError(f"tools has more than the limit of {MAX_TOOLS:,} entries", "tools")


def _levels(value: Any) -> Iterator[list[Any]]:
    """The lists and objects at each depth."""
    level = [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        yield level
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]


def json_text(value: Any) -> str:
    """A function in the value stands for what it returns. So a large one is never whole in memory, or in one call."""
    return json.dumps(value, default=lambda later: later())


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json_text(value), status, headers, "application/json")


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")
