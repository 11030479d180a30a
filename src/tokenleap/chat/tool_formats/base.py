"""The interface of a tool call format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from tokenleap.engine.grammar_builder import GrammarBuilder

Schema: TypeAlias = Mapping[str, Any]
SchemasByName: TypeAlias = Mapping[str, Schema]  # each function's name, and the JSON Schema of its arguments


class ParsedCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class ToolFormat(ABC):
    opener: str  # the text that starts a call
    other_openers: tuple[str, ...] = ()  # recognised by the parser, but never forced by the grammar
    closer: str | None = None  # None if calls run to the end of the answer
    separator: str | None = ""  # between two calls; None if only one can be forced

    @abstractmethod
    def parse(self, text: str, tools: SchemasByName) -> list[ParsedCall]:
        """`text` starts with an opener and lacks the closer. Raises ValueError unless it consists of calls."""

    @abstractmethod
    def rule(self, builder: GrammarBuilder, name: str, parameters: Schema) -> str:
        """The grammar of one call, from after its opener to the end of its closer."""
