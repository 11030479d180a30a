"""Reads the body of a chat or text completion request into requests for the engine."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from dataclasses import fields as dataclass_fields

from tokenleap.chat.grammar import answer_grammar
from tokenleap.chat.parser import OutputParser
from tokenleap.chat.prompt import ChatPrompt, encode_chat
from tokenleap.chat.tool_formats.base import Schema
from tokenleap.checks import check_number
from tokenleap.engine.input_processor import EncodedPrompt, InputProcessor
from tokenleap.engine.prompts import checked_stops
from tokenleap.engine.request import Request
from tokenleap.engine.sampling import Sampling
from tokenleap.errors import OptionError
from tokenleap.server.errors import ApiError
from tokenleap.server.fields import Fields
from tokenleap.server.openai.messages import read_messages, read_text
from tokenleap.server.openai.tools import read_tools

MAX_CHOICES = 16
_MAX_STOPS, _MAX_STOP_LENGTH = 16, 256
_MAX_TOP_LOGPROBS = 20
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
# Fields that cannot change the answer, and fields that are accepted only with the value that changes nothing.
_IGNORED = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
)
_NEUTRAL = {"echo": False, "suffix": "", "best_of": 1, "modalities": ["text"], "verbosity": "medium"}


@dataclass(frozen=True)
class CompletionRequest:
    """One HTTP request. It has an engine request per choice: `n` for its first prompt, then `n` for the next."""

    requests: list[Request]
    n: int
    stream: bool
    include_usage: bool
    include_drafts: bool
    new_parser: Callable[[], OutputParser]  # called once per choice


def read_chat_request(processor: InputProcessor, body: object) -> CompletionRequest:
    fields = Fields(body)
    chat = encode_chat(processor, read_messages(fields.require("messages", list)), read_tools(fields), _think(fields))

    num_top_logprobs = fields.integer("top_logprobs", 0, _MAX_TOP_LOGPROBS)
    if fields.get("logprobs", bool, False):
        num_top_logprobs = num_top_logprobs or 0
    elif num_top_logprobs:
        raise fields.error("top_logprobs", "needs logprobs to be true")
    else:
        num_top_logprobs = None
    limits = [fields.integer(name, 1) for name in ("max_completion_tokens", "max_tokens")]
    return _read_shared_fields(processor, fields, [chat.encoded], limits[0] or limits[1], num_top_logprobs, chat)


def read_text_request(processor: InputProcessor, body: object) -> CompletionRequest:
    fields = Fields(body)
    given = fields.require("prompt", str | list)
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > MAX_CHOICES:
        raise fields.error("prompt", f"has {len(prompts):,} prompts, and the limit is {MAX_CHOICES}")
    if not all(isinstance(p, str) or (isinstance(p, list) and all(type(t) is int for t in p)) for p in prompts):
        raise fields.error("prompt", "must be a string or a list of token ids, or a list of either")
    max_tokens = fields.integer("max_tokens", 1) or 16
    num_top_logprobs = fields.integer("logprobs", 0, _MAX_TOP_LOGPROBS)
    encoded = [processor.encode(prompt) for prompt in prompts]
    return _read_shared_fields(processor, fields, encoded, max_tokens, num_top_logprobs, None)


def _read_shared_fields(
    processor: InputProcessor,
    fields: Fields,
    prompts: Sequence[EncodedPrompt],
    max_tokens: int | None,
    num_top_logprobs: int | None,
    chat: ChatPrompt | None,
) -> CompletionRequest:
    """`num_top_logprobs` is None if no log-probabilities are wanted, and `chat` is None for a text completion."""
    n = fields.integer("n", 1, MAX_CHOICES // len(prompts)) or 1
    sampling, stops = _sampling(fields, processor.sampling), _stops(fields)
    bias = _bias(fields, processor.target.network.vocab_size)
    prediction = _prediction(fields)
    drafting = fields.one_of("draft", ["auto", "none"], "auto") == "auto"
    stream, options = fields.get("stream", bool, False), fields.nested("stream_options")
    include_usage, include_drafts = (options.get(name, bool, False) for name in ("include_usage", "include_drafts"))

    schema = _response_schema(fields)
    grammar = chat.grammar(schema) if chat else answer_grammar(processor.target.tokenizer, schema)
    fields.reject_unread(_IGNORED, _NEUTRAL)

    requests = [
        processor.request(
            prompt, max_tokens, sampling, stops, grammar=grammar, prediction=prediction, answer=i, bias=bias
        )
        for prompt in prompts
        for i in range(n)
    ]
    for request in requests:
        request.drafting, request.num_top_logprobs = drafting, num_top_logprobs
    return CompletionRequest(
        requests, n, stream, include_usage, include_drafts, chat.new_parser if chat else OutputParser
    )


def _sampling(fields: Fields, defaults: Sampling) -> Sampling:
    sampling = replace(defaults, seed=secrets.randbelow(2**31))  # the choices share one seed
    for name in (field.name for field in dataclass_fields(Sampling)):
        try:
            sampling = replace(sampling, **{name: fields.get(name, object, getattr(sampling, name))})
        except OptionError as error:
            raise ApiError(f"{error!s:.200}", name) from None
    return sampling


def _stops(fields: Fields) -> list[str]:
    stops = checked_stops(fields.get("stop", str | list, None))
    if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_LENGTH for stop in stops):
        raise fields.error("stop", f"may have up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters")
    return stops


def _bias(fields: Fields, vocab_size: int) -> dict[int, float]:
    bias = {}
    for key, value in fields.get("logit_bias", dict, {}).items():
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocab_size):
            raise fields.error("logit_bias", f"has the key {key!r:.80}, but token ids run from 0 to {vocab_size - 1}")
        bias[int(key)] = check_number(f"logit_bias[{key}]", value, -100, 100)
    return bias


def _prediction(fields: Fields) -> str:
    prediction = fields.nested("prediction")
    prediction.one_of("type", ["content"], "content")
    return read_text(prediction, "content")


def _think(fields: Fields) -> bool | None:
    effort = fields.one_of("reasoning_effort", _EFFORTS, None)
    variables = fields.nested("chat_template_kwargs")
    think: bool | None = variables.get("enable_thinking", bool, None if effort is None else effort != "none")
    variables.reject_unread()
    return think


def _response_schema(fields: Fields) -> Schema | None:
    response_format = fields.nested("response_format")
    kind = response_format.one_of("type", ["text", "json_object", "json_schema"], "text")
    schema: Schema = {"type": "object"}
    if kind == "json_schema":
        schema = response_format.nested("json_schema").require("schema", dict)
    response_format.reject_unread()
    return None if kind == "text" else schema
