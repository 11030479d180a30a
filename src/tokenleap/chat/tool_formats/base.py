"""The interface of a tool call format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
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
