"""The interface of a tool call format."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.engine.schemas.enforced import EnforcedSchema

Schema: TypeAlias = Mapping[str, Any]
SchemaFinder: TypeAlias = Callable[[str], EnforcedSchema | None]  # for the arguments of the function with a name


class ParsedCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class ToolFormat(ABC):
    opener: str  # the text that starts a call
    other_openers: tuple[str, ...] = ()  # recognised by the parser, but never forced by the grammar
    untagged_openers: tuple[str, ...] = ()  # the same, and only at the start of the content
    closer: str | None = None  # None if calls run to the end of the answer
    ends_by_itself = True  # whether a call that lacks only its closer can be told from one that was cut short
    separator: str | None = ""  # between two calls; None if only one can be forced

    @abstractmethod
    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        """`text` starts with an opener and lacks the closer. Raises ValueError unless it consists of calls."""

    @abstractmethod
    def rule(self, builder: GrammarBuilder, name: str, parameters: EnforcedSchema) -> str:
        """The grammar of one call, from after its opener to the end of its closer."""

    def calls(self, builder: GrammarBuilder, call: str, *, several: bool) -> str:
        """The grammar of an answer's calls, from after the first opener, given that of any one call."""
        if several and self.separator is not None:
            return f"{call} ({builder.literal(self.separator + self.opener)} {call})*"
        return call

    def text_then_opener(self, builder: GrammarBuilder) -> str:
        return builder.until(self.opener)

    def write(self, calls: Sequence[ParsedCall]) -> str:
        """For the history, in the formats whose templates leave calls out."""
        raise NotImplementedError


class CallList(ToolFormat):
    """One opener, and then a list of calls. `rule` is the grammar of one item."""

    def read_list(self, text: str) -> object:
        return json.loads(text)

    def write_list(self, calls: Sequence[ParsedCall]) -> str:
        return json.dumps([call._asdict() for call in calls], ensure_ascii=False)

    def parse(self, text: str, schemas: SchemaFinder) -> list[ParsedCall]:
        opener = next((each for each in (self.opener, *self.other_openers) if text.startswith(each)), "")
        calls = self.read_list(text.removeprefix(opener))
        if not isinstance(calls, list) or not calls:
            raise ValueError("not a list of calls")
        return [checked_call(call, needs_arguments=not opener) for call in calls]

    def calls(self, builder: GrammarBuilder, call: str, *, several: bool) -> str:
        more = f'(", " {call})*' if several else ""
        return f'"[" {call} {more} {builder.literal("]" + (self.closer or ""))}'

    def write(self, calls: Sequence[ParsedCall]) -> str:
        return f"{self.opener}{self.write_list(calls)}{self.closer or ''}"


def checked_call(value: object, *, needs_arguments: bool = False) -> ParsedCall:
    """From a call written as a JSON object. Raises ValueError."""
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", None if needs_arguments else {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if isinstance(arguments, dict):
            return ParsedCall(value["name"], arguments)
    raise ValueError("not a call")
