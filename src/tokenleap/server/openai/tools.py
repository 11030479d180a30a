"""Reads `tools`, `tool_choice` and `parallel_tool_calls`."""

from collections.abc import Collection

from tokenleap.chat.tools import NO_TOOLS, Tool, ToolError, ToolSet, check_tool_name
from tokenleap.server.errors import ApiError
from tokenleap.server.fields import Fields

_MAX_TOOLS = 128


def read_tools(fields: Fields) -> ToolSet:
    entries = fields.get("tools", list, [])
    choice = fields.get("tool_choice", str | dict, "auto")
    parallel = fields.get("parallel_tool_calls", bool, True)
    if len(entries) > _MAX_TOOLS:
        raise fields.error("tools", f"has {len(entries):,} entries, and the limit is {_MAX_TOOLS}")
    tools: list[Tool] = []
    for index, entry in enumerate(entries):
        tools.append(_read_tool(_function(entry, f"tools[{index}]"), [tool.name for tool in tools]))

    if isinstance(choice, dict):
        return ToolSet(tools, forced=_function(choice, "tool_choice").require("name", str))
    if choice not in ("none", "auto", "required"):
        raise fields.error("tool_choice", f"must be none, auto, required or a function, not {choice!r:.80}")
    return NO_TOOLS if choice == "none" else ToolSet(tools, required=choice == "required", parallel=parallel)


def _read_tool(function: Fields, taken_names: Collection[str]) -> Tool:
    try:
        name = function.require("name", str)
        check_tool_name(name, taken_names)
        parameters = function.get("parameters", dict, {})
        return Tool(name, function.get("description", str, ""), parameters, function.get("strict", bool, False))
    except ToolError as error:  # its message starts with the option's name, which becomes the field's whole path
        raise ApiError(function.path(str(error)), function.path(error.option)) from None


def _function(entry: object, path: str) -> Fields:
    fields = Fields(entry, path)
    fields.one_of("type", ["function"], "function")
    return fields.nested("function")
