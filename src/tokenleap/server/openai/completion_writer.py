"""Writes a completion in OpenAI's shapes: a chunk per update if it is streamed, or else one object at the end."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tokenleap.chat.parser import Delta, OutputParser, ToolCall
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.models.loading import Model
from tokenleap.server.openai.completion_request import CompletionRequest
from tokenleap.server.worker import Update

Json: TypeAlias = dict[str, Any]


@dataclass
class _ChoiceState:
    parser: OutputParser
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # kept only for an answer that is not streamed
    text_offset: int = 0  # characters in the tokens whose log-probabilities have been written
    role_sent: bool = False
    finish_reason: str | None = None


class CompletionWriter(ABC):
    id_prefix: str
    object_name: str
    chunk_object_name: str

    def __init__(self, completion: CompletionRequest, target: Model) -> None:
        self.completion = completion
        self._tokenizer = target.tokenizer
        self._header = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": target.name,
        }
        self._choices = [_ChoiceState(completion.new_parser()) for _ in completion.requests]
        self._include_logprobs = completion.requests[0].num_top_logprobs is not None

    @property
    def done(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    def add(self, update: Update) -> Json | None:
        """Returns the update's chunk, or None if the answer is not streamed. Raises the error that an update holds."""
        if update.error:
            raise update.error
        choice = self._choices[update.choice]
        delta = choice.parser.push(update.step.text, last=update.finish_reason is not None)
        choice.calls += delta.tool_calls
        choice.finish_reason = "tool_calls" if choice.calls and update.finish_reason == "stop" else update.finish_reason
        if not self.completion.stream:
            choice.reasoning.append(delta.reasoning)
            choice.content.append(delta.content)
            choice.logprobs += update.logprobs
            return None
        entry = self._choice_header(update.choice, update.logprobs) | self._chunk_fields(choice, delta)
        choice.role_sent = True
        chunk = self._header | {"object": self.chunk_object_name, "choices": [entry]}
        if self.completion.include_drafts:
            chunk["drafts"] = {"tokens": len(update.step.tokens), "spans": update.step.spans}
        return chunk

    def usage_chunk(self) -> Json:
        return self._header | {"object": self.chunk_object_name, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [
            self._choice_header(i, choice.logprobs) | self._whole_fields(choice)
            for i, choice in enumerate(self._choices)
        ]
        return self._header | {"object": self.object_name, "choices": choices, "usage": self._usage()}

    def _choice_header(self, index: int, logprobs: Sequence[TokenLogprobs]) -> Json:
        choice = self._choices[index]
        written = self._logprobs(choice, logprobs) if self._include_logprobs else None
        return {"index": index, "logprobs": written, "finish_reason": choice.finish_reason}

    def _usage(self) -> Json:
        stats = [request.stats for request in self.completion.requests]
        prompts = stats[:: self.completion.n]
        num_prompt, num_generated = sum(s.prompt_tokens for s in prompts), sum(s.generated for s in stats)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_generated,
            "total_tokens": num_prompt + num_generated,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(s.accepted for s in stats),
                "rejected_prediction_tokens": sum(s.drafted - s.accepted for s in stats),
            },
        }

    @abstractmethod
    def _chunk_fields(self, choice: _ChoiceState, delta: Delta) -> Json:
        """The fields of a streamed choice, with what one update added."""

    @abstractmethod
    def _whole_fields(self, choice: _ChoiceState) -> Json:
        """The fields of a whole choice."""

    @abstractmethod
    def _logprobs(self, choice: _ChoiceState, logprobs: Sequence[TokenLogprobs]) -> Json:
        """A choice's `logprobs` field."""


class ChatCompletionWriter(CompletionWriter):
    id_prefix, object_name, chunk_object_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _chunk_fields(self, choice: _ChoiceState, delta: Delta) -> Json:
        first_index = len(choice.calls) - len(delta.tool_calls)
        calls = [{"index": index} | _tool_call(call) for index, call in enumerate(delta.tool_calls, first_index)]
        added = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": calls}
        opening: Json = {} if choice.role_sent else {"role": "assistant", "content": ""}
        return {"delta": opening | {key: value for key, value in added.items() if value}}

    def _whole_fields(self, choice: _ChoiceState) -> Json:
        content = "".join(choice.content)
        message: Json = {"role": "assistant", "content": None if choice.calls and not content else content}
        extras = {"reasoning_content": "".join(choice.reasoning), "tool_calls": [*map(_tool_call, choice.calls)]}
        return {"message": message | {key: value for key, value in extras.items() if value}}

    def _logprobs(self, choice: _ChoiceState, logprobs: Sequence[TokenLogprobs]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = self._tokenizer.piece(token)
            return {"token": _token_text(piece), "logprob": logprob, "bytes": list(piece)}

        content = [
            entry(s.token, s.logprob) | {"top_logprobs": [entry(*pair) for pair in s.top_logprobs]} for s in logprobs
        ]
        return {"content": content, "refusal": None}


class TextCompletionWriter(CompletionWriter):
    id_prefix, object_name, chunk_object_name = "cmpl", "text_completion", "text_completion"

    def _chunk_fields(self, choice: _ChoiceState, delta: Delta) -> Json:
        return {"text": delta.content}

    def _whole_fields(self, choice: _ChoiceState) -> Json:
        return {"text": "".join(choice.content)}

    def _logprobs(self, choice: _ChoiceState, logprobs: Sequence[TokenLogprobs]) -> Json:
        piece, offsets = self._tokenizer.piece, []
        for each in logprobs:
            offsets.append(choice.text_offset)
            choice.text_offset += sum(byte & 0xC0 != 0x80 for byte in piece(each.token))  # UTF-8 lead bytes
        return {
            "tokens": [_token_text(piece(each.token)) for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [
                {_token_text(piece(token)): value for token, value in each.top_logprobs} for each in logprobs
            ],
            "text_offset": offsets,
        }


def _token_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
