"""Writes a completion in OpenAI's shapes: a chunk for each update, and the whole at the end."""

import secrets
import string
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.models.loading import Model
from tokenleap.server.orders import CompletionRequest
from tokenleap.server.splitter import Parts, Splitter
from tokenleap.server.worker import Update

Json: TypeAlias = dict[str, Any]


@dataclass
class _Choice:
    splitter: Splitter
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    scores: list[TokenLogprobs] = field(default_factory=list)  # kept only for an answer that is not streamed
    scored_length: int = 0  # in characters
    begun: bool = False
    finish_reason: str | None = None


class Reply:
    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, order: CompletionRequest, target: Model) -> None:
        self.order = order
        self._tokenizer = target.tokenizer
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": target.name}
        self._choices = [_Choice(Splitter(order.reasoning, order.toolbox)) for _ in order.requests]
        self._scored = order.requests[0].num_top_logprobs is not None

    @property
    def done(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    def take(self, update: Update) -> Json | None:
        """Returns the chunk for the update, if the answer is streamed."""
        if update.error:
            raise update.error
        choice = self._choices[update.choice]
        parts = choice.splitter.push(update.step.text, last=update.finish_reason is not None)
        calls = [_call(name, arguments) for name, arguments in parts.calls]
        choice.calls += calls
        choice.finish_reason = "tool_calls" if choice.calls and update.finish_reason == "stop" else update.finish_reason
        if not self.order.stream:
            choice.reasoning.append(parts.reasoning)
            choice.content.append(parts.content)
            choice.scores += update.scores
            return None
        entry = self._entry(update.choice, update.scores) | self._added(choice, parts, calls)
        choice.begun = True
        chunk = self._head | {"object": self.chunk_kind, "choices": [entry]}
        if self.order.with_drafts:
            chunk["drafts"] = {"tokens": len(update.step.tokens), "spans": update.step.spans}
        return chunk

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [self._entry(i, choice.scores) | self._all(choice) for i, choice in enumerate(self._choices)]
        return self._head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    def _entry(self, index: int, scores: Sequence[TokenLogprobs]) -> Json:
        choice = self._choices[index]
        logprobs = self._logprobs(choice, scores) if self._scored else None
        return {"index": index, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _usage(self) -> Json:
        stats = [request.stats for request in self.order.requests]
        prompts = stats[:: self.order.n]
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

    def _added(self, choice: _Choice, parts: Parts, calls: list[Json]) -> Json:
        raise NotImplementedError

    def _all(self, choice: _Choice) -> Json:
        raise NotImplementedError

    def _logprobs(self, choice: _Choice, scores: Sequence[TokenLogprobs]) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _added(self, choice: _Choice, parts: Parts, calls: list[Json]) -> Json:
        numbered = [{"index": index} | call for index, call in enumerate(calls, len(choice.calls) - len(calls))]
        delta = {"content": parts.content, "reasoning_content": parts.reasoning, "tool_calls": numbered}
        opening: Json = {} if choice.begun else {"role": "assistant", "content": ""}
        return {"delta": opening | {key: value for key, value in delta.items() if value}}

    def _all(self, choice: _Choice) -> Json:
        content = "".join(choice.content)
        message: Json = {"role": "assistant", "content": None if choice.calls and not content else content}
        extras = {"reasoning_content": "".join(choice.reasoning), "tool_calls": choice.calls}
        return {"message": message | {key: value for key, value in extras.items() if value}}

    def _logprobs(self, choice: _Choice, scores: Sequence[TokenLogprobs]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = self._tokenizer.piece(token)
            return {"token": _name(piece), "logprob": logprob, "bytes": list(piece)}

        content = [
            entry(s.token, s.logprob) | {"top_logprobs": [entry(*pair) for pair in s.top_logprobs]} for s in scores
        ]
        return {"content": content, "refusal": None}


class TextReply(Reply):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _added(self, choice: _Choice, parts: Parts, calls: list[Json]) -> Json:
        return {"text": parts.content}

    def _all(self, choice: _Choice) -> Json:
        return {"text": "".join(choice.content)}

    def _logprobs(self, choice: _Choice, scores: Sequence[TokenLogprobs]) -> Json:
        piece, offsets = self._tokenizer.piece, []
        for each in scores:
            offsets.append(choice.scored_length)
            choice.scored_length += sum(byte & 0xC0 != 0x80 for byte in piece(each.token))  # bytes that start one
        return {
            "tokens": [_name(piece(each.token)) for each in scores],
            "token_logprobs": [each.logprob for each in scores],
            "top_logprobs": [{_name(piece(token)): value for token, value in each.top_logprobs} for each in scores],
            "text_offset": offsets,
        }


def _name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _call(name: str, arguments: str) -> Json:
    call_id = "".join(secrets.choice(string.ascii_letters) for _ in range(9))  # Mistral's templates take no other shape
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
