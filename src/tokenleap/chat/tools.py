"""The functions that a request offers to the model, and which of them it may or must call."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenleap.chat.tool_formats.base import Schema, SchemasByName
from tokenleap.errors import OptionError

_NAME = re.compile(r"[\w.\-]{1,128}", re.ASCII)


class ToolError(OptionError):
    """`option` names the setting at fault, so that a front end can say where that is in its own request."""

    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option


def check_tool_name(name: str, taken: Collection[str]) -> None:
    if not _NAME.fullmatch(name) or name in taken:
        raise ToolError("name", "name must be unique, and made of up to 128 letters, digits, _, . and -")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)  # a JSON Schema; empty for a function that takes none
    strict: bool = False  # enforce the arguments' schema even when a call is optional

    def __post_init__(self) -> None:
        if self.parameters.get("type", "object") != "object":
            raise ToolError("parameters", "parameters must describe an object")

    @property
    def definition(self) -> dict[str, Any]:
        """What the prompt tells the model about the function."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"name": self.name, "description": self.description, "parameters": parameters}

    @property
    def arguments_schema(self) -> Schema:
        """Undeclared properties are ruled out by default, or a forced call could invent arguments without end."""
        parameters = self.definition["parameters"]
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        return {**closed, "type": "object", **parameters}


@dataclass(frozen=True)
class ToolSet:
    """The prompt describes all of `tools`, even if `forced` allows only one of them to be called."""

    tools: Sequence[Tool] = ()
    required: bool = False  # the answer must consist of calls
    forced: str | None = None  # the answer must be one call of the tool with this name
    parallel: bool = True  # an answer may have several calls

    def __post_init__(self) -> None:
        names: set[str] = set()
        for tool in self.tools:
            check_tool_name(tool.name, names)
            names.add(tool.name)
        if self.forced is not None and self.forced not in names:
            raise ToolError("tool_choice", f"tool_choice names {self.forced!r:.80}, which is not among the tools")
        if self.required and not names:
            raise ToolError("tool_choice", "tool_choice is required, but there are no tools")

    def __bool__(self) -> bool:
        return bool(self.tools)

    @cached_property
    def schemas(self) -> SchemasByName:
        """Of the tools that may be called."""
        return {tool.name: tool.arguments_schema for tool in self.tools if self.forced in (None, tool.name)}

    @property
    def must_call(self) -> bool:
        return self.required or self.forced is not None

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel and self.forced is None

    @property
    def strict(self) -> bool:
        return any(tool.strict for tool in self.tools)


NO_TOOLS = ToolSet()
