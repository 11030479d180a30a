"""What the protocols' tools and calls have in common."""

from collections.abc import Iterable

from tokenleap.chat.tools import Tool, ToolError, check_tool_name
from tokenleap.server.errors import ApiError
from tokenleap.server.protocol import Item, Json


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
        except ToolError as error:  # Its message starts with the option's name, which becomes the field's whole path.
            raise ApiError(f"{path}.{error}", f"{path}.{error.option}") from None
    return list(tools.values())
