"""The grammar of an answer that must fit a JSON Schema, call a tool, or both."""

from typing import NamedTuple

from tokenleap.chat.requests import AnswerOptions
from tokenleap.chat.tool_formats.base import ToolFormat
from tokenleap.chat.tools import NO_TOOLS, ToolError, ToolSet
from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.grammar_builder import ANY_TEXT, GrammarBuilder
from tokenleap.engine.schemas.enforced import EnforcedSchema
from tokenleap.errors import OptionError


class AnswerGrammar(NamedTuple):
    source: str | None  # None if any text will do
    warnings: list[str]  # of what it does not enforce


def answer_grammar(
    tokenizer: Tokenizer,
    options: AnswerOptions,
    reasoning: Reasoning | None = None,
    tools: ToolSet = NO_TOOLS,
    tool_format: ToolFormat | None = None,
    strict: bool = False,
) -> AnswerGrammar:
    """Reasoning before the answer is never constrained. `strict` makes every schema that is enforced strict."""
    builder, schemas, answer = GrammarBuilder(tokenizer), [], None
    if options.schema is not None:
        schemas.append(EnforcedSchema(options.schema, strict=strict or options.strict_schema))
        answer = builder.headed(builder.json(schemas[0]), reasoning)
    if tools and tool_format and (tools.constrains or answer):
        calls = []
        for name, tool in tools.callable.items():
            enforced = tool.strict or tools.must_call
            schemas.append(
                tool.schema(strict=strict or tool.strict) if enforced else EnforcedSchema({"type": "object"})
            )
            try:
                calls.append(tool_format.rule(builder, name, schemas[-1]))
            except RecursionError:
                raise OptionError(f"{schemas[-1].subject} is nested too deeply, counting references") from None
        answer = _with_calls(builder, answer, builder.either(calls), tools, tool_format, reasoning)
    warnings = [warning for schema in schemas for warning in schema.warnings]
    return AnswerGrammar(builder.source(answer, reasoning) if answer else None, warnings)


def _with_calls(
    builder: GrammarBuilder,
    json_answer: str | None,
    call: str,
    tools: ToolSet,
    tool_format: ToolFormat,
    reasoning: Reasoning | None,
) -> str:
    """The rule for an answer that may have calls. The first case that applies decides:

    a call is required:    calls
    there is a schema:     JSON that fits it | calls
    otherwise:             any text | text up to the first opener, then calls
    """
    opener, calls = tool_format.opener, tool_format.calls(builder, call, several=tools.allows_several_calls)
    if tools.must_call:
        return f"{builder.literal(opener)} {calls}"
    if json_answer is None:
        return builder.either([builder.headed(ANY_TEXT, reasoning), f"{tool_format.text_then_opener(builder)} {calls}"])
    if opener.startswith("{"):
        raise ToolError("tools", "this model's calls look like a JSON answer; give tools or response_format")
    return builder.either([json_answer, f"{builder.literal(opener)} {calls}"])
