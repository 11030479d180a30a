"""Errors that a client is told of, with their HTTP status. A protocol gives them their shape."""

from tokenleap.chat.tools import ToolError
from tokenleap.engine.batch import OutOfMemoryError
from tokenleap.engine.prompts import ContextError
from tokenleap.errors import OptionError, PromptError, TokenleapError
from tokenleap.reporting import log

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """`param` is the path of the request's field that is at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.headers = _HEADERS.get(status, {})


def as_api_error(error: Exception) -> ApiError:
    """An error that is not the client's fault is logged, and becomes a 500."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextError):
        return ApiError(str(error), code="context_length_exceeded")
    if isinstance(error, ToolError):
        return ApiError(str(error), error.option)
    if isinstance(error, OutOfMemoryError):
        log.error("a request failed: %s", error)
        return ApiError(str(error), status=503, code="out_of_memory")
    if isinstance(error, OptionError | PromptError):
        return ApiError(str(error))
    log.error("a request failed: %r", error)
    known = isinstance(error, TokenleapError)
    return ApiError(str(error) if known else f"the request failed with {type(error).__name__}", status=500)
