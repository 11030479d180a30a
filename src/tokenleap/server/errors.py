"""Errors in OpenAI's shape."""

from typing import Any

from tokenleap.engine.prompts import ContextError
from tokenleap.errors import OptionError, PromptError, TokenleapError
from tokenleap.reporting import log

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = _HEADERS.get(status, {})
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextError):
        return ApiError(str(error), code="context_length_exceeded")
    if isinstance(error, OptionError | PromptError):
        return ApiError(str(error))
    log.error("a request failed: %r", error)
    known = isinstance(error, TokenleapError)
    return ApiError(str(error) if known else f"the request failed with {type(error).__name__}", status=500)
