"""Errors that a client is told of, with their HTTP status. A protocol gives them their shape."""

import traceback
from pathlib import Path

from tokenleap.chat.limits import ContextError
from tokenleap.chat.tools import ToolError
from tokenleap.checkpoints.chat_template import TemplateError
from tokenleap.engine.batch import OutOfMemoryError
from tokenleap.engine.batch_thread import EngineStoppedError
from tokenleap.errors import OptionError, PromptError, TokenleapError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """`param` is the path of the request's field that is at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.headers = dict(_HEADERS.get(status, {}))
        self.for_log = message  # without anything that may quote a conversation


def as_api_error(error: Exception) -> ApiError:
    """An error that is not the client's fault becomes a 500."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TemplateError):
        refusal = ApiError(str(error))
        refusal.for_log = str(error).partition(":")[0]
        return refusal
    if isinstance(error, ContextError):
        return ApiError(str(error), code="context_length_exceeded")
    if isinstance(error, ToolError):
        return ApiError(str(error), error.option)
    if isinstance(error, OutOfMemoryError):
        return ApiError(str(error), status=503, code="out_of_memory")
    if isinstance(error, EngineStoppedError):
        return ApiError(f"{error}; restart the server", status=503, code="engine_stopped")
    if isinstance(error, OptionError | PromptError):
        return ApiError(str(error))
    known = isinstance(error, TokenleapError)
    failure = ApiError(str(error) if known else f"the request failed with {type(error).__name__}", status=500)
    for frame in traceback.extract_tb(error.__traceback__)[-1:]:
        failure.for_log += f", at {Path(frame.filename).name} line {frame.lineno}"
    return failure
