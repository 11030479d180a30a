"""Calls with a pair of tags around each argument: Qwen 3.5 and GLM. Strings are bare, and other values are JSON."""

import json
import re
from typing import Any

from tokenleap.chat.tool_formats import schemas
from tokenleap.chat.tool_formats.base import ParsedCall, Schema, SchemasByName, ToolFormat
from tokenleap.engine.grammar_builder import GrammarBuilder

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template writes these


class _TaggedFormat(ToolFormat):
    opener, closer = "<tool_call>", "</tool_call>"
    # The text that the grammar forces, with {} for a name, and the looser patterns that the parser accepts.
    head: str
    before_value: str
    after_value: str
    tail: str
    head_pattern: re.Pattern[str]
    argument_pattern: re.Pattern[str]

    def parse(self, text: str, tools: SchemasByName) -> list[ParsedCall]:
        head = self.head_pattern.match(text, len(self.opener))
        if not head:
            raise ValueError("not a call")
        parameters = tools.get(head[1], {})
        declared = {name: schema for name, schema, _ in schemas.properties(parameters)}
        arguments, at = {}, head.end()
        while argument := self.argument_pattern.match(text, at):
            arguments[argument[1]] = _value(argument[2], schemas.types(declared.get(argument[1]), parameters))
            at = argument.end()
        if text[at:].strip() != self.tail.strip():
            raise ValueError("not a call")
        return [ParsedCall(head[1], arguments)]

    def rule(self, builder: GrammarBuilder, name: str, parameters: Schema) -> str:
        parts = [builder.literal(self.head.format(name))]
        for key, schema, required in schemas.properties(
            schemas.check_enforceable(schemas.resolve(parameters, parameters))
        ):
            value = self._value_rule(builder, schemas.resolve(schema, parameters), parameters)
            parts.append(f"({builder.literal(self.before_value.format(key))} {value}){'' if required else '?'}")
        return " ".join([*parts, builder.literal(f"{self.tail}{self.closer}")])

    def _value_rule(self, builder: GrammarBuilder, schema: Schema, root: Schema) -> str:
        if schemas.types(schema, root) != {"string"}:
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            return f"{builder.json({**definitions, **schema})} {builder.literal(self.after_value)}"
        options = [schemas.resolve(option, root) for option in schemas.as_list(schema, "anyOf")]
        if options:
            return builder.either(self._value_rule(builder, {**option, "type": "string"}, root) for option in options)
        if words := schemas.constants(schema):
            return builder.either(builder.literal(f"{word}{self.after_value}") for word in words)
        return builder.until(self.after_value.rstrip(), schemas.string_pattern(schema)) + self._line_end(builder)

    def _line_end(self, builder: GrammarBuilder) -> str:
        end = self.after_value[len(self.after_value.rstrip()) :]
        return f" {builder.literal(end)}" if end else ""


class QwenXml(_TaggedFormat):
    """<tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>"""

    separator = "\n"
    head, before_value, after_value, tail = "\n<function={}>\n", "<parameter={}>\n", "\n</parameter>\n", "</function>\n"
    head_pattern = re.compile(r"\s*<function=([^>\n]+)>")
    argument_pattern = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Glm(_TaggedFormat):
    """<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>"""

    tail = ""
    head_pattern = re.compile(r"\s*([^\s<]+)")
    argument_pattern = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)

    def __init__(self, gap: str) -> None:
        """`gap` follows each part: a new line up to GLM-4.6, and nothing after."""
        self.separator, self.head, self.after_value = gap, "{}" + gap, "</arg_value>" + gap
        self.before_value = "<arg_key>{}</arg_key>" + gap + "<arg_value>"


def _value(text: str, types: set[str]) -> Any:
    """Parses an argument's text as one of its schema's `types`, which alone tell the number 7 from the string."""
    if types == {"string"}:
        return text
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    fitting = types | {"integer"} if "number" in types else types
    return text if "string" in types and schemas.type_of(value) not in fitting else value
