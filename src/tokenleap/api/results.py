"""What a caller gets back, and the reader that makes it from the core's updates."""

from dataclasses import dataclass
from typing import Self

from tokenleap.chat.answer import Answer, Ending
from tokenleap.chat.preparation import prepare
from tokenleap.chat.requests import ChatRequest, TextRequest
from tokenleap.chat.tools import ToolCall
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.results import Stats, Update
from tokenleap.engine.text_model import TextModel
from tokenleap.engine.text_stream import Span
from tokenleap.reporting import log


@dataclass(frozen=True)
class Step:
    """What one round added. `content` and `reasoning` can lag `text` by what may start a marker."""

    tokens: list[int]
    spans: list[Span]  # They are `text`, cut where the drafter changes or a token ends.
    done: bool
    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprobs]
    finish_reason: Ending | None

    @classmethod
    def after_the_end(cls) -> Self:
        return cls([], [], True, "", "", [], [], None)

    @property
    def text(self) -> str:
        """It can lag `tokens` by part of a character, or by what may start a stop string."""
        return "".join(span.text for span in self.spans)


@dataclass(frozen=True)
class Result:
    text: str  # It is as the model wrote it, with its markers.
    tokens: list[int]
    finish_reason: Ending
    stats: Stats
    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprobs] | None


class Reader:
    """Prepares one request, and follows its answer. Any thread may make one."""

    def __init__(self, model: TextModel, request: ChatRequest | TextRequest) -> None:
        prepared = prepare(model, request)
        for warning in prepared.warnings:
            log.warning("%s", warning)
        self.answer: Answer = prepared.answers()[0]
        self.request = self.answer.request
        self.logprobs: list[TokenLogprobs] | None = None if self.request.num_top_logprobs is None else []
        self._pieces: list[str] = []
        is_string = isinstance(request, TextRequest) and isinstance(request.prompts[0], str)
        self._may_be_a_question = is_string and model.template is not None

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, update: Update) -> Step:
        """Raises the update's error, if it has one."""
        if update.error:
            raise update.error
        self._pieces.append(update.text)
        if self.logprobs is not None:
            self.logprobs += update.logprobs
        events = [each for each in self.answer.add(update) if each.kind == "text"]
        content, reasoning = ("".join(e.text for e in events if e.part.kind == k) for k in ("content", "reasoning"))
        calls = [each.part.call for each in events if each.part.call]
        ended_itself = update.finish_reason == "stop" and not update.stop_string
        if ended_itself and self._may_be_a_question and not self.text.strip():
            log.warning(
                "the model ended at once: a string is raw text to continue; to ask it a question, "
                'pass [{"role": "user", "content": ...}]'
            )
        ending = self.answer.finish_reason
        return Step(update.tokens, update.spans, update.over, content, reasoning, calls, update.logprobs, ending)

    def result(self) -> Result:
        answer = self.answer
        assert answer.finish_reason is not None
        parts = answer.text("content"), answer.text("reasoning"), answer.calls, self.logprobs
        return Result(self.text, answer.tokens, answer.finish_reason, answer.stats, *parts)
