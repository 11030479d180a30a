"""Errors that a client is told of: their HTTP status, and their shape and words in each protocol."""

import json
import traceback
from pathlib import Path
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenleap.chat.limits import ContextError
from tokenleap.chat.tools import ToolError
from tokenleap.checkpoints.chat_template import TemplateError
from tokenleap.engine.batch import OutOfMemoryError
from tokenleap.engine.step_thread import EngineStoppedError
from tokenleap.errors import OptionError, PromptError, TokenleapError

LOGGED_ERROR = "tokenleap.error"  # A request's error is under this key of its scope, for the log.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_COMMON_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _COMMON_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    """`param` is the path of the request's field that is at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.headers = dict(_HEADERS.get(status, {}))
        self.for_log = message  # It has nothing that may quote a conversation.
        self.overflow: ContextError | None = None


def as_api_error(error: Exception) -> ApiError:
    """An error that is not the client's fault becomes a 500."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TemplateError):
        refusal = ApiError(str(error))
        refusal.for_log = str(error).partition(":")[0]
        return refusal
    if isinstance(error, ContextError):
        refusal = ApiError(str(error), code="context_length_exceeded")
        refusal.overflow = error
        return refusal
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


def openai_error(error: ApiError, path: str = "") -> dict[str, Any]:
    """llama.cpp's routes have this shape too. An overflow has its route's own words, on which agents compact."""
    kind = _COMMON_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    message, more = str(error), {}
    if overflow := error.overflow:
        message = (
            f"This model's maximum context length is {overflow.context} tokens. "
            f"However, your messages resulted in {overflow.num_tokens} tokens: {message}"
        )
        if path.endswith("/responses"):
            message = f"Your input exceeds the context window of this model. {message}"
        elif path.endswith(("/infill", "/completion")):
            kind, message = "exceed_context_size_error", f"the request exceeds the available context size: {error}"
            more = {"n_prompt_tokens": overflow.num_tokens, "n_ctx": overflow.context}
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code, **more}}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    """Claude Code reads both numbers from the words for an overflow."""
    message = str(error)
    if overflow := error.overflow:
        message = f"prompt is too long: {overflow.num_tokens} tokens > {overflow.context - 1} maximum; {message}"
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def ollama_error(error: ApiError) -> dict[str, Any]:
    """ollama's clients know an overflow by these words."""
    return {"error": f"the input length exceeds the context length: {error}" if error.overflow else str(error)}


class Refusal(Response):
    """The response for an error, in the protocol that the client speaks."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self._error = as_api_error(error)
        # Its frames hold the request's body, in a cycle that would wait for the collector.
        error.__traceback__ = error.__context__ = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[LOGGED_ERROR] = error = self._error
        if scope["path"].startswith("/api/"):
            body = ollama_error(error)
        elif "/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope):
            body = anthropic_error(error)
        else:
            body = openai_error(error, scope["path"])
        await Response(json.dumps(body), error.status, error.headers, "application/json")(scope, receive, send)
