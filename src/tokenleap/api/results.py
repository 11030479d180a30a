"""What a caller gets back, and the reader that makes it from the engine's steps."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from tokenleap.chat.answer import Answer
from tokenleap.engine import results
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.results import Stats
from tokenleap.reporting import log

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Step(results.Step):
    """What one round added. `content` and `reasoning` can lag `text` by what may start a marker."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Result:
    text: str  # as the model wrote it, with its markers
    tokens: list[int]
    finish_reason: FinishReason
    stats: Stats
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None


class Reader:
    """Follows one answer. `may_be_a_question` says that a chat model was given a plain string."""

    def __init__(self, answer: Answer, *, may_be_a_question: bool) -> None:
        self.answer, self.request = answer, answer.request
        self.tool_calls: list[ToolCall] = []
        self.logprobs: list[TokenLogprobs] | None = None if self.request.num_top_logprobs is None else []
        self._pieces: list[str] = []
        self._may_be_a_question = may_be_a_question

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def tokens(self) -> list[int]:
        return self.request.token_ids[self.request.stats.prompt_tokens :]

    def read(self) -> Step:
        """All that the request has emitted since the last call. For the thread that runs it."""
        return self.add(self.request.take_step(), self.request.take_logprobs())

    def add(self, step: results.Step, logprobs: list[TokenLogprobs]) -> Step:
        self._pieces.append(step.text)
        ending = self.request.finish_reason if step.done else None
        events = [each for each in self.answer.push(self._pieces[-1], len(step.tokens), ending) if each.kind == "text"]
        content, reasoning = ("".join(e.text for e in events if e.part.kind == k) for k in ("content", "reasoning"))
        calls = [ToolCall(c.id, c.name, json.loads(c.arguments)) for e in events if (c := e.part.call)]
        self.tool_calls += calls
        if self.logprobs is not None:
            self.logprobs += logprobs
        if ending == "stop" and self._may_be_a_question and not self.request.stop_string and not self.text.strip():
            log.warning(
                "the model ended at once: a string is raw text to continue; to ask it a question, "
                'pass [{"role": "user", "content": ...}]'
            )
        return Step(step.tokens, step.spans, step.done, content, reasoning, calls, logprobs, self.answer.finish_reason)

    def result(self) -> Result:
        answer = self.answer
        assert answer.finish_reason is not None
        parts = answer.text("content"), answer.text("reasoning"), self.tool_calls, self.logprobs
        return Result(self.text, self.tokens, answer.finish_reason, self.request.stats, *parts)
