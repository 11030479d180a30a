"""Turns the arguments of a call into a request for the loop."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from tokenleap.api.results import Reader, ToolCall
from tokenleap.chat.answer import Answer
from tokenleap.chat.grammar import answer_grammar
from tokenleap.chat.messages import tool_call_entry
from tokenleap.chat.prompt import ChatPrompt, encode_chat
from tokenleap.chat.requests import AnswerOptions, ChatRequest
from tokenleap.chat.tool_formats.json_arguments import Hermes
from tokenleap.chat.tools import NO_TOOLS, Tool, ToolSet
from tokenleap.checks import check_int, shown
from tokenleap.engine.input_processor import InputProcessor
from tokenleap.engine.logprobs import MAX_TOP_LOGPROBS
from tokenleap.engine.prompts import Prompt
from tokenleap.engine.sampling import Sampling
from tokenleap.errors import OptionError, PromptError, first_line

SchemaArgument: TypeAlias = Mapping[str, Any] | type[Any] | None
ToolsArgument: TypeAlias = Sequence[Mapping[str, Any] | Callable[..., Any]] | None


@dataclass(frozen=True)
class Arguments:
    """`Engine.begin` describes them."""

    max_tokens: int | None = None
    sampling: Sampling | None = None
    stop: str | Sequence[str] | None = None
    think: bool | None = None
    schema: SchemaArgument = None
    prediction: str | None = None
    tools: ToolsArgument = None
    logprobs: int | bool | None = None

    def reader(self, processor: InputProcessor, prompt: Prompt) -> Reader:
        """Its request is ready to join a batch. Any thread may call it."""
        schema, tools = _json_schema(self.schema), _tool_set(self.tools)
        think = False if schema is not None and self.think is None else self.think
        if not tools:
            chat = ChatPrompt(processor.encode(prompt, think), NO_TOOLS, Hermes(), continued=False)
        elif isinstance(prompt, list | tuple) and all(isinstance(each, Mapping) for each in prompt):
            chat = encode_chat(processor, ChatRequest(list(map(_with_calls, prompt)), tools=tools, think=think))
        else:
            raise PromptError("tools need a list of messages as the prompt")

        tags = chat.encoded.reasoning
        may_reason = tags and (think is not False or tags.begun or tags.answer_header)
        options = AnswerOptions(schema=schema, strict_schema=True)
        source = answer_grammar(
            processor.target.tokenizer, options, tags if may_reason else None, tools, chat.tool_format
        ).source
        grammar = processor.grammar(source) if source else None
        request = processor.request(
            chat.encoded, self.max_tokens, self.sampling, self.stop, grammar=grammar, prediction=self.prediction
        )
        if self.logprobs is not None and self.logprobs is not False:
            wanted = 0 if self.logprobs is True else self.logprobs
            request.num_top_logprobs = check_int("logprobs", wanted, 0, MAX_TOP_LOGPROBS)
        is_question = isinstance(prompt, str) and processor.target.template is not None
        return Reader(Answer(request, chat.new_parser()), may_be_a_question=is_question)


def _json_schema(schema: Any) -> Any:
    return _schema_of(schema) if isinstance(schema, type) else schema


def _schema_of(described: Any) -> dict[str, Any]:
    """Of a class's instances, or a function's arguments."""
    import pydantic

    try:
        return pydantic.TypeAdapter(described).json_schema()
    except (pydantic.PydanticUserError, TypeError) as error:
        raise OptionError(f"{shown(described)} has no JSON Schema: {first_line(error)}") from None


def _tool_set(tools: object) -> ToolSet:
    if not isinstance(tools, list | tuple | None):
        raise OptionError(f"tools must be a list, not {shown(tools)}")
    return ToolSet([_tool(each) for each in tools or ()])


def _tool(given: Any) -> Tool:
    if callable(given):
        return Tool(getattr(given, "__name__", ""), inspect.getdoc(given) or "", _schema_of(given))
    own = given.get("function", given) if isinstance(given, Mapping) else None
    if isinstance(own, Mapping):
        name, description, parameters = own.get("name"), own.get("description") or "", own.get("parameters") or {}
        if isinstance(name, str) and isinstance(description, str) and isinstance(parameters, Mapping):
            return Tool(name, description, parameters, bool(own.get("strict")))
    raise OptionError(f"a tool is a function, or a dict with name, description and parameters, not {shown(given)}")


def _with_calls(message: Any) -> Mapping[str, Any]:
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        raise PromptError(f"tool_calls must be a list, not {shown(calls)}")
    return {**message, "tool_calls": [_call_entry(i, call) for i, call in enumerate(calls)]} if calls else message


def _call_entry(index: int, call: Any) -> dict[str, Any]:
    """From a result's call, or from one in OpenAI's shape."""
    if isinstance(call, ToolCall):
        return tool_call_entry(*call)
    with suppress(AttributeError, KeyError, ValueError):
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, Mapping):
            return tool_call_entry(str(call.get("id", f"call{index}")), str(function["name"]), arguments)
    raise PromptError(f"an earlier call needs a name, and an object as its arguments, unlike {shown(call)}")
