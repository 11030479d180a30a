"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import Response

from tokenleap.server.body import json_response
from tokenleap.server.errors import ApiError, as_api_error

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(error: Exception) -> Response:
    api_error = as_api_error(error)
    return json_response(error_body(api_error), api_error.status, api_error.headers)
