"""The tools of one request, and the grammar that its choice among them needs."""

import re
from dataclasses import dataclass
from typing import Any

from tokenleap.engine.grammar_builder import ANY_TEXT, GrammarBuilder
from tokenleap.server.errors import ApiError
from tokenleap.server.fields import Fields
from tokenleap.server.tools.format import Format, Schema, Tools

_MAX_TOOLS = 128
_NAME = re.compile(r"[\w.\-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Toolbox:
    format: Format
    definitions: list[Any]  # as the template takes them
    tools: Tools  # those that may be called
    required: bool
    strict: bool
    several: bool

    def rule(self, builder: GrammarBuilder, otherwise: str | None) -> str | None:
        """The answer's grammar, if it needs one. `otherwise` is that of an answer with no call, if it has one."""
        if not (self.required or self.strict or otherwise):
            return None
        form = self.format
        rest = builder.either(form.rule(builder, name, parameters) for name, parameters in self.tools.items())
        opener, more = builder.literal(form.opener), ""
        if self.several and form.separator is not None:
            more = f"({builder.literal(form.separator + form.opener)} {rest})*"
        if self.required:
            return f"{opener} {rest} {more}"
        if otherwise is None:
            return builder.either([ANY_TEXT, f"{builder.until(form.opener)} {rest} {more}"])
        if form.opener.startswith("{"):
            raise ApiError("this model's calls look like a JSON answer; give tools or response_format", "tools")
        return builder.either([otherwise, f"{opener} {rest} {more}"])


def read_toolbox(fields: Fields, form: Format) -> Toolbox | None:
    """None if no tool may be called."""
    given = fields.get("tools", list, [])
    choice = fields.get("tool_choice", str | dict, "auto")
    several = fields.get("parallel_tool_calls", bool, True)
    if len(given) > _MAX_TOOLS:
        raise ApiError(f"tools has {len(given):,} entries, and the limit is {_MAX_TOOLS}", "tools")
    definitions, strict = [], False
    tools: dict[str, Schema] = {}
    for index, tool in enumerate(given):
        function = _function(Fields(tool, f"tools[{index}]"))
        name = function.need("name", str)
        if not _NAME.fullmatch(name) or name in tools:
            raise function.error("name", "must be unique, and made of up to 128 letters, digits, _, . and -")
        parameters = function.get("parameters", dict, None) or {"type": "object", "properties": {}}
        description = function.get("description", str, "")
        strict |= function.get("strict", bool, False)
        tools[name] = {"type": "object"} | parameters
        if tools[name]["type"] != "object":
            raise function.error("parameters", "must describe an object")
        if "properties" in parameters:  # or a forced call could go on inventing arguments
            tools[name] = {"additionalProperties": False, **tools[name]}
        described = {"name": name, "description": description, "parameters": parameters}
        definitions.append({"type": "function", "function": described})

    if isinstance(choice, dict):
        name = _function(Fields(choice, "tool_choice")).need("name", str)
        if name not in tools:
            raise ApiError(f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")
        return Toolbox(form, definitions, {name: tools[name]}, required=True, strict=strict, several=False)
    if choice not in ("none", "auto", "required"):
        raise fields.error("tool_choice", f"must be none, auto, required or a function, not {choice!r:.80}")
    if choice == "required" and not tools:
        raise fields.error("tool_choice", "is required, but there are no tools")
    if choice == "none" or not tools:
        return None
    return Toolbox(form, definitions, tools, choice == "required", strict, several)


def _function(tool: Fields) -> Fields:
    tool.one_of("type", ["function"], "function")
    return tool.within("function")
