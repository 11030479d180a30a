"""Turns the body of a completion request into requests for the loop."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from dataclasses import fields as dataclass_fields
from typing import Any

from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.checks import check_number
from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.engine.input_processor import EncodedPrompt, InputProcessor
from tokenleap.engine.prompts import checked_stops
from tokenleap.engine.request import Request
from tokenleap.engine.sampling import Sampling
from tokenleap.errors import OptionError
from tokenleap.server.errors import ApiError
from tokenleap.server.fields import Fields
from tokenleap.server.messages import read_messages, text_of
from tokenleap.server.tools.templates import TAUGHT_FORMAT, native_format, taught
from tokenleap.server.tools.toolbox import Toolbox, read_toolbox

MAX_CHOICES = 16
_MAX_STOPS, _MAX_STOP = 16, 256
_MAX_TOP_LOGPROBS = 20
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
_HARMLESS = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
)
_NEUTRAL = {"echo": False, "suffix": "", "best_of": 1, "modalities": ["text"], "verbosity": "medium"}


@dataclass(frozen=True)
class CompletionRequest:
    """One HTTP request. It has a request for each choice: `n` for its first prompt, then `n` for the next."""

    requests: list[Request]
    n: int
    stream: bool
    with_usage: bool
    with_drafts: bool
    reasoning: Reasoning | None
    toolbox: Toolbox | None


def chat_order(processor: InputProcessor, body: object) -> CompletionRequest:
    fields = Fields(body)
    messages = read_messages(fields.need("messages", list))
    template = processor.target.template
    native = native_format(template.source) if template else None
    toolbox = read_toolbox(fields, native or TAUGHT_FORMAT)
    tools = toolbox.definitions if toolbox else []
    variables: dict[str, Any] = {"tools": tools} if native and tools else {}
    prompt = processor.encode(messages if native else taught(messages, tools), _think(fields), **variables)

    num_top_logprobs = fields.count("top_logprobs", 0, _MAX_TOP_LOGPROBS)
    scored = fields.get("logprobs", bool, False)
    if num_top_logprobs and not scored:
        raise fields.error("top_logprobs", "needs logprobs to be true")
    limits = [fields.count(name, 1) for name in ("max_completion_tokens", "max_tokens")]
    return _order(
        processor, fields, [prompt], limits[0] or limits[1], (num_top_logprobs or 0) if scored else None, toolbox
    )


def text_order(processor: InputProcessor, body: object) -> CompletionRequest:
    fields = Fields(body)
    given = fields.need("prompt", str | list)
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > MAX_CHOICES:
        raise fields.error("prompt", f"has {len(prompts):,} prompts, and the limit is {MAX_CHOICES}")
    if not all(isinstance(p, str) or (isinstance(p, list) and all(type(t) is int for t in p)) for p in prompts):
        raise fields.error("prompt", "must be a string or a list of token ids, or a list of either")
    limit, num_top_logprobs = fields.count("max_tokens", 1) or 16, fields.count("logprobs", 0, _MAX_TOP_LOGPROBS)
    return _order(processor, fields, [processor.encode(prompt) for prompt in prompts], limit, num_top_logprobs, None)


def _order(
    processor: InputProcessor,
    fields: Fields,
    prompts: Sequence[EncodedPrompt],
    max_tokens: int | None,
    num_top_logprobs: int | None,
    toolbox: Toolbox | None,
) -> CompletionRequest:
    n = fields.count("n", 1, MAX_CHOICES // len(prompts)) or 1
    sampling, stops = _sampling(fields, processor.sampling), _stops(fields)
    bias = _bias(fields, processor.target.network.vocab_size)
    prediction = _prediction(fields)
    drafting = fields.one_of("draft", ["auto", "none"], "auto") == "auto"
    stream, options = fields.get("stream", bool, False), fields.within("stream_options")
    with_usage, with_drafts = (options.get(name, bool, False) for name in ("include_usage", "include_drafts"))

    builder, reasoning = GrammarBuilder(processor.target.tokenizer), prompts[0].reasoning
    answer = _format_rule(fields, builder)
    if toolbox:
        answer = toolbox.rule(builder, answer)
    grammar = builder.source(answer, reasoning) if answer else None
    fields.refuse_rest(_HARMLESS, _NEUTRAL)

    requests = [
        processor.request(
            prompt, max_tokens, sampling, stops, grammar=grammar, prediction=prediction, answer=i, bias=bias
        )
        for prompt in prompts
        for i in range(n)
    ]
    for request in requests:
        request.drafting, request.num_top_logprobs = drafting, num_top_logprobs
    return CompletionRequest(requests, n, stream, with_usage, with_drafts, reasoning, toolbox)


def _sampling(fields: Fields, defaults: Sampling) -> Sampling:
    sampling = replace(defaults, seed=secrets.randbelow(2**31))  # one for all the choices
    for name in (field.name for field in dataclass_fields(Sampling)):
        try:
            sampling = replace(sampling, **{name: fields.get(name, object, getattr(sampling, name))})
        except OptionError as error:
            raise ApiError(f"{error!s:.200}", name) from None
    return sampling


def _stops(fields: Fields) -> list[str]:
    stops = checked_stops(fields.get("stop", str | list, None))
    if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP for stop in stops):
        raise fields.error("stop", f"may have up to {_MAX_STOPS} strings of up to {_MAX_STOP} characters")
    return stops


def _bias(fields: Fields, vocab_size: int) -> dict[int, float]:
    bias = {}
    for key, value in fields.get("logit_bias", dict, {}).items():
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocab_size):
            raise fields.error("logit_bias", f"has the key {key!r:.80}, but token ids run from 0 to {vocab_size - 1}")
        bias[int(key)] = check_number(f"logit_bias[{key}]", value, -100, 100)
    return bias


def _prediction(fields: Fields) -> str:
    prediction = fields.within("prediction")
    prediction.one_of("type", ["content"], "content")
    return text_of(prediction, "content")


def _think(fields: Fields) -> bool | None:
    effort = fields.one_of("reasoning_effort", _EFFORTS, None)
    variables = fields.within("chat_template_kwargs")
    think: bool | None = variables.get("enable_thinking", bool, None if effort is None else effort != "none")
    variables.refuse_rest()
    return think


def _format_rule(fields: Fields, builder: GrammarBuilder) -> str | None:
    wanted = fields.within("response_format")
    kind = wanted.one_of("type", ["text", "json_object", "json_schema"], "text")
    schema = wanted.within("json_schema").need("schema", dict) if kind == "json_schema" else {"type": "object"}
    wanted.refuse_rest()
    return None if kind == "text" else builder.json(schema)
