"""Calls with tags around each argument: Qwen 3.5, GLM and MiniCPM5. Strings are bare, and the rest is JSON."""

import json
import re
from contextlib import suppress
from typing import Any

from tokenleap.chat.tool_formats import python_literals
from tokenleap.chat.tool_formats.bare_values import ANY_KEY, IN_THIS_FORMAT, BareValues
from tokenleap.chat.tool_formats.base import ParsedCall, SchemaFinder, ToolFormat
from tokenleap.engine.grammar_builder import ANY_TEXT, GrammarBuilder
from tokenleap.engine.schemas.alternatives import Alternatives, property_schema
from tokenleap.engine.schemas.enforced import EnforcedSchema, Json, Subschema
from tokenleap.errors import OptionError


class _TaggedFormat(ToolFormat):
    opener, closer = "<tool_call>", "</tool_call>"
    # The text that the grammar forces, with {} for a name, and the looser patterns that the parser accepts.
    head: str
    before_value: str
    tail: str
    value_closer: str
    before_closer: str  # the parser drops it if it is there
    after_closer: str
    head_pattern: re.Pattern[str]
    key_pattern: re.Pattern[str]
    tail_pattern: re.Pattern[str]

    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        calls: list[ParsedCall] = []
        at = len(self.opener) * text.startswith(self.opener)
        while not calls or text[at:].strip():
            if not (head := self.head_pattern.match(text, at)):
                raise ValueError("not a call")
            texts, at = {}, head.end()
            while key := self.key_pattern.match(text, at):
                end = self._value_end(text, key.end())
                texts[key[1]], at = self.unwrapped(text[key.end() : end]), end + len(self.value_closer)
            if not (tail := self.tail_pattern.match(text, at)):
                raise ValueError("not a call")
            calls.append(ParsedCall(head[1], _arguments(texts, schemas(head[1]))))
            at = tail.end()
        return calls

    def unwrapped(self, value: str) -> str:
        return value.removesuffix(self.before_closer)

    def string_rules(self, builder: GrammarBuilder, text: str) -> list[str]:
        """For a value and its closer, which `unwrapped` turns into the lexeme `text`."""
        if self.before_closer:
            text = f'({text} "\\n" | ({text} & ~/(?s:.*)\\n/))'
        return [builder.until(self.value_closer, text)]

    def _value_end(self, text: str, start: int) -> int:
        """A list or an object may have the closer inside one of its strings."""
        if text.startswith(("[", "{"), start):
            with suppress(ValueError):
                end = json.JSONDecoder().raw_decode(text, start)[1]
                if text.startswith(self.before_closer + self.value_closer, end):
                    start = end
        return text.index(self.value_closer, start)

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        arguments = _ArgumentsGrammar(builder, parameters, self).arguments()
        return f"{builder.literal(self.head.format(name))} {arguments} {builder.literal(f'{self.tail}{self.closer}')}"


class _ArgumentsGrammar(BareValues):
    keys = re.compile(r"[^<>\n]+")

    def __init__(self, builder: GrammarBuilder, schema: EnforcedSchema, tags: _TaggedFormat) -> None:
        super().__init__(builder, schema)
        self._tags = tags

    def object_members(self, option: Json) -> str:
        literal, (before_key, after_key) = self.builder.literal, self._tags.before_value.split("{}")
        if "enum" in option:
            self.schema.give_up("enum", "", IN_THIS_FORMAT)
        parts = [
            f"({literal(before_key + name + after_key)} {self._value(schema, name)}){'' if required else '?'}"
            for name, schema, required in self.members(option, "")
        ]
        if (others := self.others(option)) is not None:
            parts.append(f"({literal(before_key)} {ANY_KEY} {literal(after_key)} {self._value(others, '')})*")
        return " ".join(parts) or '""'

    def _value(self, schema: Subschema, place: str) -> str:
        builder, tags = self.builder, self._tags
        end, options, in_json = tags.before_closer + tags.value_closer, [], []
        for option in self.alternatives.of(schema, place):
            if option["type"] in ("null", "boolean"):  # with its closer, so that the lexer cannot take it for a string
                values = [each for each in (None, True, False) if self.alternatives.fits_alternative(each, option)]
                options += [builder.literal(json.dumps(value) + end) for value in values]
            elif option["type"] != "string":
                in_json += [option] if "enum" not in option or self.alternatives.constants(option) else []
            elif "enum" in option:
                options += [builder.literal(word + end) for word in self.words(option, tags.value_closer, place)]
            elif text := self.text(option, place):
                options += tags.string_rules(builder, text)
        if in_json:
            options.append(f"{builder.json(self.schema, {'anyOf': in_json})} {builder.literal(end)}")
        return f"{builder.rule(self.either(options, place))} {builder.literal(tags.after_closer)}"


class QwenXml(_TaggedFormat):
    """<tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>"""

    separator, other_openers = "\n", ("<function=",)
    head, before_value, tail = "\n<function={}>\n", "<parameter={}>\n", "</function>\n"
    before_closer, value_closer, after_closer = "\n", "</parameter>", "\n"
    head_pattern = re.compile(r"\s*<function=([^>\n]+)>")
    key_pattern = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
    tail_pattern = re.compile(r"\s*</function>")


class Glm(_TaggedFormat):
    """<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>"""

    tail, before_closer, value_closer = "", "", "</arg_value>"
    head_pattern = re.compile(r"\s*([^\s<]+)")
    key_pattern = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>")
    tail_pattern = re.compile(r"\s*\Z")
    ends_by_itself = False

    def __init__(self, gap: str) -> None:
        """`gap` follows each part: a new line up to GLM-4.6, and nothing after."""
        self.separator, self.head, self.after_closer = gap, "{}" + gap, gap
        self.before_value = "<arg_key>{}</arg_key>" + gap + "<arg_value>"


class MiniCpm(_TaggedFormat):
    """<function name="NAME"><param name="KEY">VALUE</param>...</function>, where a string may be in a CDATA section."""

    opener, closer, separator = '<function name="', "</function>", "\n"
    head, before_value, tail = '{}">', '<param name="{}">', ""
    before_closer, value_closer, after_closer = "", "</param>", ""
    head_pattern = re.compile(r'([^"<>\s]+)">')
    key_pattern = re.compile(r'\s*<param name="([^<>\n]+)">')
    tail_pattern = re.compile(r"\s*\Z")
    ends_by_itself = False
    _OPEN, _CLOSE = "<![CDATA[", "]]>"

    def unwrapped(self, value: str) -> str:
        is_section = value.startswith(self._OPEN) and value.endswith(self._CLOSE)
        return value[len(self._OPEN) : -len(self._CLOSE)] if is_section else value

    def string_rules(self, builder: GrammarBuilder, text: str) -> list[str]:
        section = f'"{self._OPEN}" {builder.until(self._CLOSE, text)} {builder.literal(self.value_closer)}'
        return [section, builder.until(self.value_closer, f'({text} & ~("{self._OPEN}" {ANY_TEXT}))')]

    def _value_end(self, text: str, start: int) -> int:
        if text.startswith(self._OPEN, start):
            return text.index(self._CLOSE + self.value_closer, start) + len(self._CLOSE)
        return super()._value_end(text, start)


def _arguments(texts: dict[str, str], schema: EnforcedSchema | None) -> dict[str, Any]:
    """Only the schema tells the number 7 from the string. The first alternative that the whole call fits decides."""
    readings = []
    if schema:
        alternatives = Alternatives(schema)
        with suppress(OptionError):  # it is too complex
            for option in alternatives.of(schema.root):
                readings.append(
                    {k: _value(text, property_schema(option, k), alternatives) for k, text in texts.items()}
                )
                if alternatives.fits_alternative(readings[-1], option):
                    return readings[-1]
    return readings[0] if readings else {key: _as_json(text) for key, text in texts.items()}


def _value(text: str, schema: Subschema, alternatives: Alternatives) -> Any:
    if alternatives.fits(value := _as_json(text), schema):
        return value
    if any(option["type"] == "string" for option in alternatives.of(schema)):
        return text
    return value


def _as_json(text: str) -> Any:
    """The value that the text spells, unless that is a string, since strings are written bare. Else the text."""
    try:
        value = python_literals.loads(text)  # templates write True, None and lists as Python does
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    return text if isinstance(value, str) else value
