"""The grammar of an answer that must fit a JSON Schema, call a tool, or both."""

from tokenleap.chat.tool_formats.base import Schema, ToolFormat
from tokenleap.chat.tools import NO_TOOLS, ToolError, ToolSet
from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.grammar_builder import ANY_TEXT, GrammarBuilder


def answer_grammar(
    tokenizer: Tokenizer,
    schema: Schema | None,
    reasoning: Reasoning | None = None,
    tools: ToolSet = NO_TOOLS,
    tool_format: ToolFormat | None = None,
) -> str | None:
    """The grammar's source, or None if any text will do. Reasoning before the answer is never constrained."""
    builder = GrammarBuilder(tokenizer)
    answer = None if schema is None else builder.json(schema)
    if tools and tool_format and (tools.must_call or tools.strict or answer):
        answer = _with_calls(builder, answer, tools, tool_format)
    return builder.source(answer, reasoning) if answer else None


def _with_calls(builder: GrammarBuilder, json_answer: str | None, tools: ToolSet, tool_format: ToolFormat) -> str:
    """The rule for an answer that may have calls. The first case that applies decides:

    a call is required:    calls
    there is a schema:     JSON that fits it | calls
    some tool is strict:   any text | text up to the first opener, then calls
    """
    opener, separator = tool_format.opener, tool_format.separator
    call = builder.either(tool_format.rule(builder, name, parameters) for name, parameters in tools.schemas.items())
    calls = call  # from after the first opener
    if tools.allows_several_calls and separator is not None:
        calls += f" ({builder.literal(separator + opener)} {call})*"

    if tools.must_call:
        return f"{builder.literal(opener)} {calls}"
    if json_answer is None:
        return builder.either([ANY_TEXT, f"{builder.until(opener)} {calls}"])
    if opener.startswith("{"):
        raise ToolError("tools", "this model's calls look like a JSON answer; give tools or response_format")
    return builder.either([json_answer, f"{builder.literal(opener)} {calls}"])
