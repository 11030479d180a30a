"""The form that the answer to a prompt takes: what binds it, and how it is read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tokenleap.chat.fitting import Fitted
from tokenleap.chat.grammar import AnswerGrammar, answer_grammar
from tokenleap.chat.harmony_parser import HarmonyParser
from tokenleap.chat.parser import OutputParser
from tokenleap.chat.requests import AnswerOptions, ChatRequest
from tokenleap.chat.tool_formats.base import ToolFormat
from tokenleap.chat.tools import ToolSet
from tokenleap.checkpoints.reasoning import Reasoning, reasoning_after, reasoning_left_open
from tokenleap.engine.text_model import TextModel
from tokenleap.errors import OptionError


class AnswerForm(NamedTuple):
    """`Request` describes the last three fields."""

    grammar: AnswerGrammar
    new_parser: Callable[[], OutputParser] = OutputParser
    reasoning: Reasoning | None = None
    end_tokens: frozenset[int] = frozenset()
    unshown: bytes = b""


def chat_form(
    model: TextModel, request: ChatRequest, fitted: Fitted, tokens: Sequence[int], *, strict: bool
) -> AnswerForm:
    """For the prompt `tokens`, which were made from `fitted`."""
    assert model.template
    source, options, tools = model.template.source, request.options, request.tools
    if not fitted.continued:
        reasoning = reasoning_after(source, model.tokenizer.decode(tokens[-24:]))
    elif options.schema is not None or tools.must_call:
        raise OptionError("an answer that is begun cannot be bound to a schema or a call; leave out one of them")
    else:
        reasoning = reasoning_left_open(source, fitted.messages[-1]["content"])
    may_reason = reasoning and (request.think is not False or reasoning.begun or reasoning.answer_header)
    allowed = reasoning if may_reason else None
    grammar = answer_grammar(model.tokenizer, options, allowed, tools, fitted.tool_format, strict)
    return AnswerForm(grammar, partial(parser_for, reasoning, tools, fitted.tool_format), reasoning)


def text_form(model: TextModel, options: AnswerOptions, *, strict: bool) -> AnswerForm:
    return AnswerForm(answer_grammar(model.tokenizer, options, strict=strict))


def parser_for(reasoning: Reasoning | None, tools: ToolSet, tool_format: ToolFormat) -> OutputParser:
    if reasoning and reasoning.answer_header:
        return HarmonyParser(tools, tool_format)
    return OutputParser(reasoning, tools, tool_format if tool_format.opener else None)
