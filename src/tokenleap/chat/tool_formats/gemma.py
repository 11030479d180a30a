"""Gemma 4's calls: like JSON, but with bare keys, and strings between a special quote with no escapes."""

import json
import re
from typing import Any

from tokenleap.chat.tool_formats.bare_values import ANY_KEY, BareValues
from tokenleap.chat.tool_formats.base import ParsedCall, SchemaFinder, ToolFormat
from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.engine.schemas.enforced import EnforcedSchema, Json, Subschema

_QUOTE = '<|"|>'
_CALL = re.compile(r"<\|tool_call>\s*call:([^\s{]+)(\{.*\})\s*", re.DOTALL)
_BARE_KEY = re.compile(r"([{,])\s*([^\s{}\[\],:][^{}\[\],:]*):")


class Gemma(ToolFormat):
    opener, closer = "<|tool_call>", "<tool_call|>"

    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        call = _CALL.fullmatch(text)
        parts = call[2].split(_QUOTE) if call else []
        if not call or len(parts) % 2 == 0:
            raise ValueError("not a call")
        as_json = [json.dumps(part) if index % 2 else _as_json(part) for index, part in enumerate(parts)]
        return [ParsedCall(call[1], json.loads("".join(as_json)))]

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        arguments = _ValueGrammar(builder, parameters).value(parameters.root, "")
        return f"{builder.literal(f'call:{name}')} {arguments} {builder.literal('<tool_call|>')}"


def _as_json(between_strings: str) -> str:
    text = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", between_strings)  # the template writes null as None
    return _BARE_KEY.sub(lambda key: f"{key[1]}{json.dumps(key[2].strip())}:", text)


class _ValueGrammar(BareValues):
    """Writes the grammar of the values, in Gemma's notation, that fit a schema."""

    keys = re.compile(r"(?!\s)[^{}\[\],:<]+(?<!\s)")

    def __init__(self, builder: GrammarBuilder, schema: EnforcedSchema) -> None:
        super().__init__(builder, schema)
        self._rules: dict[str, str] = {}  # rules by schema, so that a schema may contain itself

    def value(self, schema: Subschema, place: str) -> str:
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = self.builder.reserve()
            options = [rule for option in self.alternatives.of(schema, place) for rule in self._options(option, place)]
            self.builder.define(self._rules[key], self.either(options, place))
        return self._rules[key]

    def _options(self, option: Json, place: str) -> list[str]:
        builder, kind = self.builder, option["type"]
        if "enum" in option:
            values = self.words(option, _QUOTE, place) if kind == "string" else self.alternatives.constants(option)
            if kind not in ("number", "integer") or not values:
                return [builder.literal(self._serialised(value)) for value in values]
        if kind == "string":
            text = self.text(option, place)
            return [f"{builder.literal(_QUOTE)} {builder.until(_QUOTE, text)}"] if text else []
        if kind == "array":
            return self._array(option, place)
        if kind == "object":
            return [f'"{{" {self._members(option, place)} "}}"']
        scalar = {key: value for key, value in option.items() if not isinstance(value, dict | list) or key == "enum"}
        return [builder.json(self.schema, scalar)]

    def _array(self, option: Json, place: str) -> list[str]:
        first, rest = option.get("prefixItems", []), option.get("items", True)
        minimum, maximum = option.get("minItems", 0), option.get("maxItems")
        if not self.alternatives.of(rest, place):
            maximum = len(first) if maximum is None else min(maximum, len(first))
        if maximum is not None and maximum < minimum:
            return []
        heads, tail = (first or [rest])[:maximum], ""
        if maximum is None or maximum > len(heads):
            most = "" if maximum is None else maximum - len(heads)
            tail = f'("," {self.value(rest, place)}){{{max(minimum - len(heads), 0)},{most}}}'
        for index, schema in reversed(list(enumerate(heads))):
            comma = '","' * (index > 0)
            tail = self.builder.rule(f"({comma} {self.value(schema, place)} {tail}){'?' * (index >= minimum)}")
        return [f'"[" {tail} "]"']

    def _members(self, option: Json, place: str) -> str:
        builder, declared = self.builder, sorted(self.members(option, place), key=lambda member: member.name.lower())
        if (others := self.others(option)) is not None:
            member = builder.rule(f'{ANY_KEY} ":" {self.value(others, place)}')
            return f'({member} ("," {member})*)?'
        members = [(f"{builder.literal(f'{m.name}:')} {self.value(m.schema, m.name)}", m.required) for m in declared]
        return self.joined(members, ",")

    def _serialised(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{_QUOTE}{value}{_QUOTE}"
        if isinstance(value, list):
            return f"[{','.join(map(self._serialised, value))}]"
        if isinstance(value, dict):
            for key in value:
                self.check_key(key)
            return "{" + ",".join(f"{key}:{self._serialised(item)}" for key, item in value.items()) + "}"
        return json.dumps(value)
