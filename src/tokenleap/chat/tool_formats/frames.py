"""The grammar of the calls that a model chooses to make. It binds their frame and name, and not their layout."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from tokenleap.engine.grammar_builder import GrammarBuilder, quoted
from tokenleap.engine.schemas.enforced import EnforcedSchema
from tokenleap.errors import OptionError

GAP = r"/[ \t\r\n]{1,64}/?"
_STRING_END = r'([^"\\]|\\(["\\\/bfnrt]|u[0-9a-fA-F]{4}))*"'  # Line breaks need no escape, since the parsers take them.
_SCALAR = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null/"


class Frames:
    """The `lax` tools share one rule, so a thousand of them cost little more than one."""

    def __init__(self, builder: GrammarBuilder, lax: Sequence[str], strict: Mapping[str, EnforcedSchema]) -> None:
        self.builder, self._lax, self._strict = builder, lax, strict
        self._names: dict[str, str] = {}

    def named(self, lax_rest: str, strict_rest: Callable[[EnforcedSchema], str], quote: str = "") -> str:
        """A tool's name, and then `lax_rest`, or what `strict_rest` makes of a strict tool's schema."""
        options = [f"{self._lax_names(quote)} {self.builder.rule(lax_rest)}"] if self._lax else []
        for name, schema in self._strict.items():
            try:
                options.append(f"{quoted(quote + name + quote)} {strict_rest(schema)}")
            except RecursionError:
                raise OptionError(f"{schema.subject} is nested too deeply, counting references") from None
        return self.builder.either(options)

    @cached_property
    def json_object(self) -> str:
        """Any object, in any layout."""
        builder, string = self.builder, f'/"{_STRING_END}/'
        value = builder.reserve()
        any_object = self.listed("{", builder.rule(f'{string} {GAP} ":" {GAP} {value}'), "}")
        builder.define(value, f"{string} | {_SCALAR} | {any_object} | {self.listed('[', value, ']')}")
        return any_object

    @cached_property
    def json_call(self) -> str:
        """An object that has a name, and may have arguments, a type and an id, in any order.

        Models that have seen OpenAI's shape also put the name under "function", or all of the call.
        """
        builder, comma, colon = self.builder, f'{GAP} "," {GAP}', f'{GAP} ":" {GAP}'
        arguments = builder.rule(f'/"(arguments|parameters)"/ {colon}')
        name, inner = builder.rule(f'/"(name|function)"/ {colon}'), builder.rule(f'/"function"/ {colon}')
        label = builder.rule(f'/"(type|id)"/ {colon} /"{_STRING_END}/')
        lax = builder.rule(f'{arguments} ({self.json_object} | /"\\{{{_STRING_END}/)')
        before = builder.rule(f"{comma} {arguments}")
        named = self.named(f"({comma} {label})? ({comma} {lax})?", lambda each: f"{before} {builder.json(each)}", '"')
        name_last = f"""| {lax} {comma} {name} {self._lax_names('"')}""" if self._lax else ""
        own = builder.rule(f"{name} {named} {name_last}")
        members = f'({label} {comma}){{0,2}} ({own} | {inner} "{{" {GAP} {own} {GAP} "}}") ({comma} {label}){{0,2}}'
        return builder.rule(f'"{{" {GAP} {members} {GAP} "}}"')

    def listed(self, opener: str, item: str, closer: str, *, may_be_empty: bool = True) -> str:
        items = f'({item} {GAP} ("," {GAP} {item} {GAP})*){"?" * may_be_empty}'
        return self.builder.rule(f'"{opener}" {GAP} {items} "{closer}"')

    def closed(self, closer: str | None) -> str:
        """The answer may end in place of the closer."""
        return f"{GAP} ({self.builder.literal(closer)} | {self.builder.end_token()})" if closer else ""

    def empty_list(self, closer: str | None) -> str:
        """No call, and then the first character of an answer, which begins no marker."""
        closing = f"({self.builder.literal(closer)} {GAP})?" if closer else ""
        return rf'"[" {GAP} "]" {GAP} {closing} /[^\s<]/'

    def _lax_names(self, quote: str) -> str:
        if quote not in self._names:
            self._names[quote] = self.builder.lexeme(" | ".join(quoted(quote + name + quote) for name in self._lax))
        return self._names[quote]
