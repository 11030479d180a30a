"""The form that the answer to a prompt takes: what binds it, and how it is read."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from tokenleap.chat.fitting import Fitted
from tokenleap.chat.grammar import AnswerGrammar, answer_grammar, optional_calls_grammar
from tokenleap.chat.harmony_parser import HarmonyParser
from tokenleap.chat.parser import OutputParser
from tokenleap.chat.requests import AnswerOptions, ChatRequest
from tokenleap.chat.tool_formats.base import ToolFormat
from tokenleap.chat.tool_formats.json_arguments import Harmony
from tokenleap.chat.tools import ToolSet
from tokenleap.checkpoints.reasoning import Reasoning, reasoning_after, reasoning_left_open, reasoning_tags
from tokenleap.engine.reasoning_budget import ReasoningBudget, budget_for
from tokenleap.engine.text_model import TextModel
from tokenleap.errors import OptionError


class AnswerForm(NamedTuple):
    """`Request` describes the last four fields."""

    grammar: AnswerGrammar
    new_parser: Callable[[], OutputParser] = OutputParser
    reasoning: Reasoning | None = None
    end_tokens: frozenset[int] = frozenset()
    unshown: bytes = b""
    budget: ReasoningBudget | None = None


def chat_form(
    model: TextModel, request: ChatRequest, fitted: Fitted, tokens: Sequence[int], *, strict: bool
) -> AnswerForm:
    """Returns the form for the prompt `tokens`, which were made from `fitted`."""
    assert model.template
    source, options, tools = model.template.source, request.options, request.tools
    constraint = options.constraint or ("call" if tools.must_call else None)
    if not fitted.continued:
        reasoning = reasoning_after(source, model.tokenizer.decode(tokens[-24:]))
    elif constraint:
        raise OptionError(f"an answer that is begun cannot be bound to a {constraint}; leave out one of them")
    else:
        reasoning = reasoning_left_open(source, fitted.messages[-1]["content"])
    tags, tool_format, tokenizer = reasoning or reasoning_tags(source), fitted.tool_format, model.tokenizer
    allowed = tags
    if constraint:
        allowed = reasoning if reasoning and _reasoning_is_on(model, request, fitted, reasoning) else None
        grammar = answer_grammar(tokenizer, options, allowed, tools, tool_format, strict)
    else:
        grammar = optional_calls_grammar(tokenizer, tags, tools, tool_format) if tools else AnswerGrammar(None, [])
    budget = budget_for(options.reasoning_budget, allowed, tokenizer, may_call=bool(tools))
    if constraint in ("grammar", "regex"):  # Its white space counts, and whatever looks like a marker is its text.
        parser = partial(parser_for, allowed, tools, tool_format, bound=True) if allowed else OutputParser
        return AnswerForm(grammar, parser, allowed, budget=budget)
    markers = [*((tags.opener, tags.closer) if tags else ()), tool_format.opener, tool_format.closer or ""]
    new_parser = partial(
        parser_for, tags, tools, tool_format, _mentioned(markers, request), bound=options.schema is not None
    )
    # SentencePiece writes a text's first word with a space before it, which is no part of the text.
    has_space = not fitted.continued and tokenizer.decode(tokenizer.encode("a")).startswith(" ")
    return AnswerForm(grammar, new_parser, tags, unshown=b" " if has_space else b"", budget=budget)


def text_form(model: TextModel, options: AnswerOptions, *, strict: bool) -> AnswerForm:
    return AnswerForm(answer_grammar(model.tokenizer, options, strict=strict))


def with_text_budget(model: TextModel, form: AnswerForm, budget: int | None, tokens: Sequence[int]) -> AnswerForm:
    """A client that applies the chat template itself gets the budget that a chat would."""
    if budget is None or model.template is None or form.grammar.source:
        return form
    reasoning = reasoning_after(model.template.source, model.tokenizer.decode(tokens[-24:]))
    return form._replace(budget=budget_for(budget, reasoning, model.tokenizer, may_call=True))


def parser_for(
    reasoning: Reasoning | None,
    tools: ToolSet,
    tool_format: ToolFormat,
    mentioned: Collection[str] = (),
    *,
    bound: bool = False,
) -> OutputParser:
    if isinstance(tool_format, Harmony) or (reasoning and reasoning.answer_header):
        return HarmonyParser(tools, tool_format, in_header=reasoning is not None, bound=bound)
    return OutputParser(reasoning, tools, tool_format, mentioned, bound=bound)


def _reasoning_is_on(model: TextModel, request: ChatRequest, fitted: Fitted, reasoning: Reasoning) -> bool:
    """Where the request does not say, it is on unless asking for it would change the prompt."""
    if reasoning.begun or reasoning.answer_header:
        return True
    if (think := fitted.variables.get("enable_thinking", request.think)) is False:
        return False
    assert model.template
    render = partial(model.template.render, fitted.messages, **fitted.variables)
    if reasoning.answer_tags:  # Granite 3 reasons only if its prompt explains the tags.
        return "".join(reasoning.answer_tags) in render()
    return bool(think) or render() == render(enable_thinking=True)


def _mentioned(markers: Sequence[str], request: ChatRequest) -> frozenset[str]:
    """Finds the markers that the client has written itself, and so may want back as text."""
    texts = [str(each.get("content")) for each in request.messages if each.get("role") not in ("assistant", "tool")]
    return frozenset(marker for marker in markers if any(marker in text for text in texts))
