"""Tools, calls and results as the text of messages, for templates that do not write them."""

import json
import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby

from tokenleap.chat.tool_formats.base import ParsedCall, ToolFormat
from tokenleap.chat.tool_formats.json_arguments import Hermes
from tokenleap.chat.tools import Tool
from tokenleap.checkpoints.chat_template import Message
from tokenleap.checkpoints.escaping import Markup, Quoted, joined, map_strings
from tokenleap.checkpoints.tokenizer import BRACKETS

_HOW_TO_CALL = Markup("""

To call one, write its name and arguments as JSON between tags, like this:
<tool_call>
{"name": "the name", "arguments": {"a parameter": "its value"}}
</tool_call>""")


def with_calls_as_text(messages: Sequence[Message], tool_format: ToolFormat) -> list[Message]:
    """Moves an assistant's calls into its content."""
    rewritten: list[Message] = []
    for message in messages:
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if entries := message.get("tool_calls"):
            calls = [ParsedCall(entry["function"]["name"], entry["function"]["arguments"]) for entry in entries]
            rest["content"] = joined([message["content"], joined(_written(calls, tool_format))], "\n")
        rewritten.append(rest)
    return rewritten


def _written(calls: Sequence[ParsedCall], tool_format: ToolFormat) -> Iterator[str]:
    """The calls' text, in pieces. The brackets in their names and arguments are quoted, so no tag there counts."""
    fence = f"#{secrets.token_hex(8)}#"
    fenced = str.maketrans({bracket: fence + bracket + fence for bracket in BRACKETS})
    calls = [ParsedCall(*map_strings(call, lambda text: text.translate(fenced))) for call in calls]
    try:
        text = tool_format.write(calls)
    except NotImplementedError:  # The template has the marks of a family whose own template writes the calls.
        text = Hermes().write(calls)
    return (Quoted(piece) if index % 2 else piece for index, piece in enumerate(text.split(fence)))


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Turns each run of results into one user's message."""
    rewritten: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        rewritten += [results_as_text(run)] if role == "tool" else run
    return rewritten


def results_as_text(results: Sequence[Message]) -> Message:
    wrapped = ([Markup("<tool_response>\n"), each["content"], Markup("\n</tool_response>")] for each in results)
    return {"role": "user", "content": joined(map(joined, wrapped), "\n")}


def with_tool_instructions(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Describes the tools and the Hermes format at the end of the system message, which is added if there is none."""
    functions = "\n".join(_json(tool.definition) for tool in tools)
    instructions = joined([f"You can call these functions:\n{functions}", _HOW_TO_CALL])
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": joined([first["content"], instructions], "\n\n")}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def with_tools_in_system_message(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Phi-4-mini's template reads them there, as text."""
    opening = {"role": "system", "content": "You are a helpful assistant with some tools."}
    first, *rest = messages if messages[0]["role"] == "system" else [opening, *messages]
    return [{**first, "tools": _json([tool.definition for tool in tools])}, *rest]


def with_schema_as_text(tool: Tool) -> Tool:
    """For a template that walks through a schema, and fails on this one."""
    schema = f"Its arguments have this JSON Schema: {_json(tool.definition['parameters'])}"
    return Tool(tool.name, joined([tool.description, schema], " "))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
