"""Writes an answer as a message, in which each part is a content block."""

import secrets
from collections.abc import Sequence
from typing import Any

from tokenleap.chat.answer import Answer, Event, Part
from tokenleap.engine.results import Update
from tokenleap.server.errors import ApiError, anthropic_error
from tokenleap.server.protocol import Json, Served, ServerEvent, Writer

_SIGNATURE = "tokenleap"  # Nothing is signed, but clients drop reasoning that has no signature.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(Writer):
    def __init__(self, answers: Sequence[Answer], served: Served) -> None:
        super().__init__(answers, served)
        (self._answer,) = answers
        self._header = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": served.name,
        }

    def opening(self) -> list[ServerEvent]:
        """How much of the prompt is cached is not known yet. The last event corrects that."""
        usage = {"input_tokens": self._answer.stats.prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [_event("message_start", message=self._header | empty)]

    def keep_alive(self) -> ServerEvent:
        return _event("ping")

    def add(self, update: Update, events: Sequence[Event]) -> list[ServerEvent]:
        written = []
        for kind, part, text in events:
            if kind == "start":
                written.append(_event("content_block_start", index=part.index, content_block=_block(part, begun=True)))
            elif kind == "text":
                name, field = _DELTAS[part.kind]
                written.append(_event("content_block_delta", index=part.index, delta={"type": name, field: text}))
            else:
                if part.kind == "reasoning":
                    signature = {"type": "signature_delta", "signature": _SIGNATURE}
                    written.append(_event("content_block_delta", index=part.index, delta=signature))
                written.append(_event("content_block_stop", index=part.index))
        return written

    def closing(self) -> list[ServerEvent]:
        return [_event("message_delta", delta=self._stop(), usage=self._usage()), _event("message_stop")]

    def failure(self, error: ApiError) -> list[ServerEvent]:
        return [ServerEvent(anthropic_error(error), "error")]

    def whole(self) -> Json:
        return self._header | {"content": [*map(_block, self._answer.parts)], **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(self._answer.finish_reason or "")
        string = None if reason else self._answer.stop_string
        return {"stop_reason": reason or ("stop_sequence" if string else "end_turn"), "stop_sequence": string}

    def _usage(self) -> Json:
        stats = self._answer.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._answer.generated,
        }


def _block(part: Part, *, begun: bool = False) -> Json:
    """One that has only `begun` has no text yet."""
    if part.call:
        return {
            "type": "tool_use",
            "id": part.call.id,
            "name": part.call.name,
            "input": {} if begun else part.call.arguments,
        }
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "" if begun else part.text, "signature": "" if begun else _SIGNATURE}
    return {"type": "text", "text": "" if begun else part.text}


def _event(name: str, /, **fields: Any) -> ServerEvent:
    return ServerEvent({"type": name, **fields}, name)
