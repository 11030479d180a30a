"""LFM2's calls: a Python list of calls with keyword arguments."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenleap.chat.tool_formats.bare_values import ANY_KEY, IN_THIS_FORMAT, BareValues
from tokenleap.chat.tool_formats.base import CallList, ParsedCall, Reading, SchemaFinder
from tokenleap.chat.tool_formats.frames import GAP, Frames
from tokenleap.chat.tool_formats.literals import LiteralReader, unescaped
from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.engine.schemas.enforced import EnforcedSchema, Json, Subschema

_KEY = r"[\w$@.+\-]+"
# LFM2.5's templates do not escape an apostrophe, so a string ends only at one that the rest of a call can follow.
_AFTER_A_VALUE = rf"\s*(?:,\s*{_KEY}\s*=|,?\s*\)\s*(?:,\s*{_KEY}\(|,?\s*\]\s*(?:<\|tool_call_end\|>|\Z)|,?\s*\Z))"
_APOSTROPHES = rf"'((?:\\.|(?!'{_AFTER_A_VALUE})[^\\])*+)'"
_STRING_LEXEMES = r"""/"([^"\\]|\\(.|\n))*"/ | /'([^'\\]|('+ *)*\\(.|\n)|('+ *)+[^',:)\]}\s\\])*('+ *)+/"""


class Pythonic(CallList):
    """<|tool_call_start|>[NAME(KEY=VALUE, ...), ...]<|tool_call_end|>"""

    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"

    def parse(self, text: str, schemas: SchemaFinder, *, ended: bool) -> Reading:
        reader = LiteralReader(text.removeprefix(self.opener))
        reader.take(r"\[")
        calls, rest = [], ""
        with suppress(ValueError):
            while True:
                calls.append(ParsedCall(reader.expect(rf"({_KEY})\s*\(")[1], _keyword_arguments(reader)))
                reader.take(r",?\s*\]?")
                rest = reader.rest
        return Reading(calls, rest)

    def frame(self, frames: Frames) -> str:
        builder = frames.builder
        lax = builder.reserve()
        builder.define(lax, f"""({_STRING_LEXEMES} | /[^"'()]+/ | "(" {lax})* ")" """)
        call = frames.named(f'"(" {lax}', lambda schema: f'"(" {_KeywordGrammar(builder, schema).arguments()} ")"')
        calls = f'"[" {GAP} {call} {GAP} ("," {GAP} {call} {GAP})* ("," {GAP})? "]"'
        return f"{GAP} ({calls} {frames.closed(self.closer)} | {frames.empty_list(self.closer)})"

    def write_list(self, calls: Sequence[ParsedCall]) -> str:
        def written(call: ParsedCall) -> str:
            pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.arguments.items())
            return f"{call.name}({', '.join(pairs)})"

        return f"[{', '.join(map(written, calls))}]"

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        return f'{builder.literal(f"{name}(")} {_KeywordGrammar(builder, parameters).arguments()} ")"'


def _keyword_arguments(reader: LiteralReader) -> dict[str, Any]:
    arguments = {}
    while not reader.take(r"\)"):
        key, string = reader.expect(rf"({_KEY})\s*=")[1], reader.take(_APOSTROPHES)
        arguments[key] = unescaped(string[1]) if string else reader.value()
        reader.expect(r",|(?=\))")
    return arguments


class _KeywordGrammar(BareValues):
    """A value is JSON. An argument itself may also be True, False, None or a string in single quotes."""

    keys = re.compile(_KEY)

    def object_members(self, option: Json) -> str:
        if "enum" in option:
            self.schema.give_up("enum", "", IN_THIS_FORMAT)
        members = self.members(option, "")
        if (others := self.others(option)) is not None:
            member = self.builder.rule(f'{ANY_KEY} "=" {self._value(others, "")}')
            return f'({member} (", " {member})*)?'
        literal = self.builder.literal
        return self.joined(
            [(f"{literal(f'{m.name}=')} {self._value(m.schema, m.name)}", m.required) for m in members], ", "
        )

    def _value(self, schema: Subschema, place: str) -> str:
        builder, in_json, options = self.builder, [], list[str]()
        for option in self.alternatives.of(schema, place):
            listed = self.alternatives.constants(option) if "enum" in option else None
            in_json += [option] if listed != [] else []
            options += [f'"{word}"' for word in (None, True, False) if self.alternatives.fits_alternative(word, option)]
            is_free = option["type"] == "string" and not {"pattern", "format"} & option.keys()
            if option["type"] == "string" and listed is not None:
                options += [builder.literal(f"'{word}'") for word in listed if not {"'", "\\"} & set(word)]
            elif is_free and (text := self.text(option, place)):
                options.append(builder.lexeme(rf'''"'" ({text} & /[^'\\]*/) "'"'''))
        if in_json:
            options.append(builder.json(self.schema, {"anyOf": in_json}))
        return builder.rule(self.either(options, place))
