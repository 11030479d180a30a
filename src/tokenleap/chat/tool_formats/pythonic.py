"""LFM2's calls: a Python list of calls with keyword arguments."""

import json
import re
from collections.abc import Sequence

from tokenleap.chat.tool_formats import python_literals
from tokenleap.chat.tool_formats.bare_values import ANY_KEY, IN_THIS_FORMAT, BareValues
from tokenleap.chat.tool_formats.base import CallList, ParsedCall
from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.engine.schemas.enforced import EnforcedSchema, Json, Subschema


class Pythonic(CallList):
    """<|tool_call_start|>[NAME(KEY=VALUE, ...), ...]<|tool_call_end|>"""

    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"

    def read_list(self, text: str) -> object:
        return python_literals.loads(text, calls=True)

    def write_list(self, calls: Sequence[ParsedCall]) -> str:
        def written(call: ParsedCall) -> str:
            pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.arguments.items())
            return f"{call.name}({', '.join(pairs)})"

        return f"[{', '.join(map(written, calls))}]"

    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        return f'{builder.literal(f"{name}(")} {_KeywordGrammar(builder, parameters).arguments()} ")"'


class _KeywordGrammar(BareValues):
    """A value is JSON. An argument itself may also be True, False, None or a string in single quotes."""

    keys = re.compile(python_literals.KEY)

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
