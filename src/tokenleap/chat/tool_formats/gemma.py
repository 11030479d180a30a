"""Gemma 4's calls: like JSON, but with bare keys, and strings between a special quote with no escapes."""

import json
import re
from typing import Any

from tokenleap.chat.tool_formats import schemas
from tokenleap.chat.tool_formats.base import ParsedCall, Schema, SchemasByName, ToolFormat
from tokenleap.engine.grammar_builder import GrammarBuilder

_QUOTE = '<|"|>'
_CALL = re.compile(r"<\|tool_call>\s*call:([^\s{]+)(\{.*\})\s*", re.DOTALL)
_BARE_KEY = re.compile(r"([{,])\s*([^\s{}\[\],:][^{}\[\],:]*):")
_TYPES = ("object", "array", "string", "number", "boolean", "null")


class Gemma(ToolFormat):
    opener, closer = "<|tool_call>", "<tool_call|>"

    def parse(self, text: str, tools: SchemasByName) -> list[ParsedCall]:
        call = _CALL.fullmatch(text)
        parts = call[2].split(_QUOTE) if call else []
        if not call or len(parts) % 2 == 0:
            raise ValueError("not a call")
        as_json = [json.dumps(part) if index % 2 else _as_json(part) for index, part in enumerate(parts)]
        return [ParsedCall(call[1], json.loads("".join(as_json)))]

    def rule(self, builder: GrammarBuilder, name: str, parameters: Schema) -> str:
        arguments = _ValueGrammar(builder, parameters).value(parameters)
        return f"{builder.literal(f'call:{name}')} {arguments} {builder.literal('<tool_call|>')}"


def _as_json(between_strings: str) -> str:
    text = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", between_strings)  # the template writes null as None
    return _BARE_KEY.sub(lambda key: f"{key[1]}{json.dumps(key[2].strip())}:", text)


class _ValueGrammar:
    """Writes the grammar of the values, in Gemma's notation, that fit a schema."""

    def __init__(self, builder: GrammarBuilder, root: Schema) -> None:
        self._builder = builder
        self._root = root
        self._rules: dict[str, str] = {}  # rules by schema, so that a schema may contain itself

    def value(self, given: object) -> str:
        builder, schema = self._builder, schemas.check_enforceable(schemas.resolve(given, self._root))
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = builder.reserve()
            if values := schemas.constants(schema):
                options = [builder.literal(_serialise(value)) for value in values]
            elif "anyOf" in schema:
                options = [self.value(option) for option in schemas.as_list(schema, "anyOf")]
            else:
                options = [self._typed(schema, kind) for kind in schemas.as_list(schema, "type") or _TYPES]
            builder.define(self._rules[key], " | ".join(options))
        return self._rules[key]

    def _typed(self, schema: Schema, kind: str) -> str:
        builder = self._builder
        if kind == "string":
            return f"{builder.literal(_QUOTE)} {builder.until(_QUOTE, schemas.string_pattern(schema))}"
        if kind == "array":
            minimum, maximum = schemas.bounds(schema, "minItems", "maxItems")
            if maximum == 0:
                return '"[" "]"'
            item = self.value(schema.get("items"))
            more = (
                ""
                if maximum == 1
                else f'("," {item}){{{max(minimum - 1, 0)},{"" if maximum is None else maximum - 1}}}'
            )
            return f'"[" ({item} {more}){"" if minimum else "?"} "]"'
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        return builder.json({**schema, "type": kind})

    def _members(self, schema: Schema) -> str:
        builder, declared = self._builder, sorted(schemas.properties(schema), key=lambda entry: entry[0].lower())
        others = schema.get("additionalProperties", True)
        if "properties" not in schema and not declared and others is not False:
            member = builder.rule(f'/[A-Za-z_][A-Za-z0-9_]*/ ":" {self.value(others)}')
            return f'({member} ("," {member})*)?'
        # Two rules for the members from here on: `first` if none came before, and `later` if a comma is needed.
        first = later = '""'
        for name, value, required in reversed(declared):
            member = f"{builder.literal(f'{name}:')} {self.value(value)} {later}"
            first = builder.rule(member if required else f"{member} | {first}")
            later = builder.rule(f'"," {member}' if required else f'"," {member} | {later}')
        return first


def _serialise(value: Any) -> str:
    if isinstance(value, str):
        return f"{_QUOTE}{value}{_QUOTE}"
    if isinstance(value, list):
        return f"[{','.join(map(_serialise, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_serialise(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)
