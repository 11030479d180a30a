"""Writes chat and text completions: a chunk for each update if they are streamed, or else one object at the end."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import ClassVar

from tokenleap.chat.answer import Answer, Event, Part
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.results import Update
from tokenleap.server.errors import ApiError, openai_error
from tokenleap.server.logprobs import check_held
from tokenleap.server.protocol import Json, Served, ServerEvent, Settings, Writer

MAX_ECHOED = 1 << 24  # characters
_DONE = ServerEvent("[DONE]")


class StreamOptions(Settings):
    harmless: ClassVar[tuple[str, ...]] = ("include_obfuscation",)
    include_usage: bool = False
    include_drafts: bool = False


class _CompletionWriter(Writer):
    id_prefix: str
    object_name: str
    chunk_object_name: str

    def __init__(self, answers: Sequence[Answer], served: Served, n: int, options: StreamOptions, stream: bool) -> None:
        super().__init__(answers, served)
        self._n, self._options, self._stream = n, options, stream
        self._tokenizer = served.model.tokenizer
        self._header = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
        self._header["model"] = served.name
        self._logprobs: list[list[TokenLogprobs]] = [[] for _ in answers]  # They are kept unless they are streamed.
        self._begun: set[int] = set()  # Something has been written of these choices.
        self._num_logprobs = 0
        self._text_of = cache(lambda token: _token_text(self._tokenizer.piece(token)))

    def add(self, update: Update, events: Sequence[Event]) -> list[ServerEvent]:
        logprobs = [] if self.answers[update.choice].silent else update.logprobs
        if not self._stream:
            self._hold(sum(1 + len(each.top_logprobs) for each in logprobs))
            self._logprobs[update.choice] += logprobs
            return []
        fields = self._chunk_fields(update.choice, [event for event in events if event.kind == "text"])
        chunk = self._header | {"object": self.chunk_object_name}
        chunk["choices"] = [self._choice(update.choice, logprobs) | fields]
        self._begun.add(update.choice)
        if self._options.include_drafts:
            chunk["drafts"] = {"tokens": len(update.tokens), "spans": update.spans}
        return [ServerEvent(chunk)]

    def closing(self) -> list[ServerEvent]:
        usage = self._header | {"object": self.chunk_object_name, "choices": [], "usage": self._usage()}
        return [ServerEvent(usage), _DONE] if self._options.include_usage else [_DONE]

    def failure(self, error: ApiError) -> list[ServerEvent]:
        return [ServerEvent(openai_error(error)), _DONE]

    def whole(self) -> Json:
        choices = [self._choice(i, logprobs) | self._whole_fields(i) for i, logprobs in enumerate(self._logprobs)]
        return self._header | {"object": self.object_name, "choices": choices, "usage": self._usage()}

    def _hold(self, count: int) -> None:
        self._num_logprobs += count
        check_held(self._num_logprobs)

    def _choice(self, index: int, logprobs: Sequence[TokenLogprobs]) -> Json:
        answer = self.answers[index]
        written = None if answer.request.num_top_logprobs is None else self._written_logprobs(index, logprobs)
        return {"index": index, "logprobs": written, "finish_reason": answer.finish_reason}

    def _usage(self) -> Json:
        stats = [answer.stats for answer in self.answers]
        prompts = stats[:: self._n]
        num_prompt, num_generated = sum(s.prompt_tokens for s in prompts), sum(a.generated for a in self.answers)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_generated,
            "total_tokens": num_prompt + num_generated,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(answer.reasoning_tokens for answer in self.answers),
                "accepted_prediction_tokens": sum(s.accepted for s in stats),
                "rejected_prediction_tokens": sum(s.drafted - s.accepted for s in stats),
            },
        }

    @abstractmethod
    def _chunk_fields(self, index: int, texts: Sequence[Event]) -> Json:
        """The fields of a streamed choice, with what one update added."""

    @abstractmethod
    def _whole_fields(self, index: int) -> Json: ...

    @abstractmethod
    def _written_logprobs(self, index: int, logprobs: Sequence[TokenLogprobs]) -> Json: ...


class ChatCompletionWriter(_CompletionWriter):
    id_prefix, object_name, chunk_object_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _chunk_fields(self, index: int, texts: Sequence[Event]) -> Json:
        calls = [event.part for event in texts if event.part.call]
        first_index = len(self.answers[index].calls) - len(calls) if calls else 0
        added = {
            "content": "".join(event.text for event in texts if event.part.kind == "content"),
            "reasoning_content": "".join(event.text for event in texts if event.part.kind == "reasoning"),
            "tool_calls": [{"index": number} | _tool_call(call) for number, call in enumerate(calls, first_index)],
        }
        opening: Json = {} if index in self._begun else {"role": "assistant", "content": ""}
        return {"delta": opening | {key: value for key, value in added.items() if value}}

    def _whole_fields(self, index: int) -> Json:
        answer = self.answers[index]
        content = answer.text("content")
        message: Json = {"role": "assistant", "content": None if answer.calls and not content else content}
        calls = [_tool_call(part) for part in answer.parts if part.call]
        extras = {"reasoning_content": answer.text("reasoning"), "tool_calls": calls}
        return {"message": message | {key: value for key, value in extras.items() if value}}

    def _written_logprobs(self, index: int, logprobs: Sequence[TokenLogprobs]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._text_of(token), "logprob": logprob, "bytes": list(self._tokenizer.piece(token))}

        def scored(each: TokenLogprobs) -> Json:
            return entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top_logprobs]}

        return {"content": [partial(scored, each) for each in logprobs], "refusal": None}


class TextCompletionWriter(_CompletionWriter):
    id_prefix, object_name, chunk_object_name = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        answers: Sequence[Answer],
        served: Served,
        n: int,
        options: StreamOptions,
        stream: bool,
        echoed: Sequence[str | list[int]] | None,
    ) -> None:
        """`echoed` has the prompts, if each choice begins with its own."""
        super().__init__(answers, served, n, options, stream)
        decode = self._tokenizer.decode
        self._echoed = [each if isinstance(each, str) else decode(each) for each in echoed or ()]
        self._offsets = [0] * len(answers)  # The tokens whose scores have been written have this many characters.
        scored = [answer.request for answer in answers if answer.request.scores_prompt]
        self._hold(sum(len(each.tokens) * (1 + (each.num_top_logprobs or 0)) for each in scored))
        if n * sum(map(len, self._echoed)) > MAX_ECHOED:
            raise ApiError(f"the choices would echo more than the limit of {MAX_ECHOED:,} characters; lower n", "n")

    def _chunk_fields(self, index: int, texts: Sequence[Event]) -> Json:
        return {"text": self._echo(index) + "".join(event.text for event in texts)}

    def _whole_fields(self, index: int) -> Json:
        return {"text": self._echo(index) + self.answers[index].text("content")}

    def _echo(self, index: int) -> str:
        return self._echoed[index // self._n] if self._echoed and index not in self._begun else ""

    def _written_logprobs(self, index: int, logprobs: Sequence[TokenLogprobs]) -> Json:
        piece, answer, offsets = self._tokenizer.piece, self.answers[index], []
        first: list[int] = []  # The prompt's first token has no score.
        if answer.prompt_logprobs is not None and index not in self._begun:
            first, logprobs = [answer.request.tokens[0]], [*answer.prompt_logprobs, *logprobs]
        is_start = first == [self._tokenizer.start_token]
        unwritten = is_start and not self._echo(index).encode().startswith(piece(first[0]))
        tokens = first + [each.token for each in logprobs]
        for position, token in enumerate(tokens):
            offsets.append(self._offsets[index])
            if position or not unwritten:
                self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in piece(token))  # These begin characters.
        tops = [partial(self._top, each) for each in logprobs]
        return {
            "tokens": [*map(self._text_of, tokens)],
            "token_logprobs": [None] * len(first) + [each.logprob for each in logprobs],
            "top_logprobs": [None] * len(first) + tops,
            "text_offset": offsets,
        }

    def _top(self, scored: TokenLogprobs) -> Json:
        return {self._text_of(token): value for token, value in scored.top_logprobs}


def _token_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _tool_call(part: Part) -> Json:
    assert part.call
    return {"id": part.call.id, "type": "function", "function": {"name": part.call.name, "arguments": part.text}}
