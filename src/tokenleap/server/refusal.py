"""The response for an error, in the shape of the protocol that the client speaks."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenleap.server.anthropic.writer import error_body as anthropic_error
from tokenleap.server.body import json_response
from tokenleap.server.errors import as_api_error
from tokenleap.server.openai.errors import error_body as openai_error
from tokenleap.server.request_log import record_of


class Refusal(Response):
    def __init__(self, error: Exception) -> None:
        super().__init__()
        self._error = as_api_error(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record_of(scope).error = error = self._error
        anthropic = "/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)
        body = anthropic_error(error) if anthropic else openai_error(error)
        await json_response(body, error.status, error.headers)(scope, receive, send)
