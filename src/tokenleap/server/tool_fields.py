"""What the protocols' tools and calls have in common."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from tokenleap.chat.tools import Tool, ToolError, check_tool_name
from tokenleap.server.body import parse_json
from tokenleap.server.errors import ApiError
from tokenleap.server.protocol import Item, Json

MAX_TOOLS = 1024


class Function(Item):
    name: str = ""
    description: str = ""
    parameters: Json = {}
    strict: bool = False


def read_tools(functions: Iterable[tuple[str, Function]]) -> list[Tool]:
    """Each function comes with its path in the body, for errors."""
    tools: dict[str, Tool] = {}
    for path, function in functions:
        try:
            check_tool_name(function.name, tools)
            tools[function.name] = Tool(function.name, function.description, function.parameters, function.strict)
        except ToolError as error:  # its message starts with the option's name, which becomes the field's whole path
            raise ApiError(f"{path}.{error}", f"{path}.{error.option}") from None
    return list(tools.values())


def earlier_arguments(given: str | Json) -> Json:
    """Templates need an object. What a model once wrote that is none stays in view, as the text of one argument."""
    value: Any = given or {}
    if isinstance(value, str):
        with suppress(ApiError):
            value = parse_json(value)
    return value if isinstance(value, dict) else {"arguments": given}
