"""Gemma 4's calls: like JSON, but with bare keys, and strings between a special quote with no escapes."""

import json
import re
from typing import Any

from tokenleap.chat.tool_formats.bare_values import ANY_KEY, BareValues
from tokenleap.chat.tool_formats.base import ParsedCall, Reading, SchemaFinder, ToolFormat
from tokenleap.chat.tool_formats.frames import GAP, Frames
from tokenleap.chat.tool_formats.literals import STRING, LiteralReader, unescaped
from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.engine.schemas.enforced import EnforcedSchema, Json, Subschema
from tokenleap.engine.triggers import Triggers

_QUOTE = '<|"|>'


class Gemma(ToolFormat):
    opener, closer, inner_markers = "<|tool_call>", "<tool_call|>", (_QUOTE,)

    def parse(self, text: str, schemas: SchemaFinder, *, ended: bool) -> Reading:
        reader = _GemmaReader(text)
        name = reader.expect(r"<\|tool_call>\s*call:([^\s{]+)\s*(?=\{)")[1]
        return Reading([ParsedCall(name, reader.value())], reader.rest)

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        return f"{builder.literal(f'call:{name}')} {self._arguments(builder, parameters)}"

    def frame(self, frames: Frames) -> str:
        named = frames.named(f'{GAP} "{{"', lambda schema: self._arguments(frames.builder, schema))
        return f'{GAP} "call:" {named}'

    def triggers(self) -> Triggers:
        return super().triggers()._replace(closer=r"<tool_call\|>", end=r"\}\s*<tool_call\|>")

    def without_markers(self, text: str) -> str:
        return super().without_markers(text.replace(_QUOTE, '"').replace(f"{self.opener}call:", self.opener))

    def _arguments(self, builder: GrammarBuilder, parameters: EnforcedSchema) -> str:
        return f"{_ValueGrammar(builder, parameters).value(parameters.root, '')} {builder.literal('<tool_call|>')}"


class _GemmaReader(LiteralReader):
    """The model also falls back on the quotes of JSON or Python, for keys as well as values."""

    def value(self) -> Any:
        # A quote that nothing could follow is inside the string.
        string = self.take(r'<\|"\|>(.*?)<\|"\|>(?=\s*[,\]}])')
        return string[1] if string else super().value()

    def key(self) -> str:
        if key := self.take(r'<\|"\|>(.*?)<\|"\|>(?=\s*:)'):
            return key[1]
        if key := self.take(rf"(?:{STRING})(?=\s*:)"):
            return unescaped(key[0].lstrip()[1:-1])
        return self.expect(r"[^{}\[\],:]+(?::[A-Za-z_][\w.\-]*(?=:))*")[0].strip()


class _ValueGrammar(BareValues):
    """Writes the grammar of the values, in Gemma's notation, that fit a schema."""

    keys = re.compile(r"(?!\s)[^{}\[\],:<]+(?<!\s)")

    def __init__(self, builder: GrammarBuilder, schema: EnforcedSchema) -> None:
        super().__init__(builder, schema)
        self._rules: dict[str, str] = {}  # Each schema has one rule, so that it may contain itself.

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
