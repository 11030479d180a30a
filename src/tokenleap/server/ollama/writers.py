"""Writes ollama's answers: a line of JSON for each update if they are streamed, or else one object at the end."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime

from tokenleap.chat.answer import Answer, Event
from tokenleap.chat.tools import ToolCall
from tokenleap.checkpoints.chat_template import Message
from tokenleap.engine.results import Update
from tokenleap.server.body import json_text
from tokenleap.server.errors import ApiError, ollama_error
from tokenleap.server.logprobs import HeldLogprobs
from tokenleap.server.ollama.context import context_of, encoded
from tokenleap.server.protocol import Json, Served, ServerEvent, Writer

LINES_OF_JSON = "application/x-ndjson"


def timestamp(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def header(name: str) -> Json:
    return {"model": name, "created_at": timestamp(datetime.now(UTC))}


def nanoseconds(seconds: float) -> int:
    """Clients divide by these, so none is 0."""
    return max(round(seconds * 1e9), 1)


class _OllamaWriter(Writer):
    media_type = LINES_OF_JSON

    def __init__(self, answers: Sequence[Answer], served: Served, name: str, *, stream: bool) -> None:
        super().__init__(answers, served)
        (self._answer,), self._name, self._stream = answers, name, stream
        self._logprobs = HeldLogprobs(served.model.tokenizer)

    @staticmethod
    def framed(event: ServerEvent | None) -> str:
        return f"{json_text(event.data)}\n" if event else ""

    def keep_alive(self) -> ServerEvent:
        """Clients parse every line, so this is a piece with no text."""
        return ServerEvent(header(self._name) | self._texts("", "", []) | {"done": False})

    def add(self, update: Update, events: Sequence[Event]) -> list[ServerEvent]:
        self._logprobs.add([] if self._answer.silent else update.logprobs)
        if not self._stream:
            return []
        texts = [event for event in events if event.kind == "text"]
        content, thinking = ("".join(e.text for e in texts if e.part.kind == kind) for kind in ("content", "reasoning"))
        calls, scores = [event.part.call for event in texts if event.part.call], self._scores()
        if not (content or thinking or calls or scores):
            return []
        return [ServerEvent(header(self._name) | self._texts(content, thinking, calls) | {"done": False} | scores)]

    def closing(self) -> list[ServerEvent]:
        return [ServerEvent(header(self._name) | self._texts("", "", []) | self._ending())]

    def failure(self, error: ApiError) -> list[ServerEvent]:
        return [ServerEvent(ollama_error(error))]

    def whole(self) -> Json:
        texts = self._texts(self._answer.text("content"), self._answer.text("reasoning"), self._answer.calls)
        return header(self._name) | texts | self._ending() | self._scores()

    def _scores(self) -> Json:
        return {"logprobs": taken} if (taken := self._logprobs.take()) else {}

    def _ending(self) -> Json:
        answer, stats, timing = self._answer, self._answer.stats, self.served.timing
        return {
            "done": True,
            "done_reason": "length" if answer.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(timing.seconds),
            "load_duration": nanoseconds(timing.load_seconds),
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_duration": nanoseconds(stats.prefill_seconds),
            "eval_count": answer.generated,
            "eval_duration": nanoseconds(stats.decode_seconds),
        }

    @abstractmethod
    def _texts(self, content: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        """`calls` are the last of the answer's so far."""


class ChatWriter(_OllamaWriter):
    def _texts(self, content: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        written = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(calls, len(self._answer.calls) - len(calls))
        ]
        optional = {key: value for key, value in (("thinking", thinking), ("tool_calls", written)) if value}
        return {"message": {"role": "assistant", "content": content} | optional}


class GenerateWriter(_OllamaWriter):
    def __init__(
        self, answers: Sequence[Answer], served: Served, name: str, messages: Sequence[Message] | None, *, stream: bool
    ) -> None:
        """A prompt that went through the chat template has `messages`, and its reply a `context`."""
        super().__init__(answers, served, name, stream=stream)
        self._context = context_of(messages, served.model) if messages else None

    def _texts(self, content: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        return {"response": content} | ({"thinking": thinking} if thinking else {})

    def _ending(self) -> Json:
        if self._context is None:
            return super()._ending()
        answer = encoded(self._answer.text("content"), self.served.model)
        return super()._ending() | {"context": self._context + answer}
