"""What the server needs to know of one family's way to write tool calls."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from tokenleap.engine.grammar_builder import GrammarBuilder

Schema: TypeAlias = Mapping[str, Any]
Tools: TypeAlias = Mapping[str, Schema]  # each function's parameters, by its name


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Format:
    opener: str
    other_openers: tuple[str, ...] = ()  # read, but never forced
    closer: str | None = None  # None if calls run to the end of the answer
    separator: str | None = ""  # between two calls; None if only one can be forced

    def read(self, text: str, tools: Tools) -> list[Call]:
        """`text` starts with an opener and lacks the closer. Raises ValueError if it is not made of calls."""
        raise NotImplementedError

    def rule(self, builder: GrammarBuilder, name: str, parameters: Schema) -> str:
        """The grammar of a call, from after its opener to the end of its closer."""
        raise NotImplementedError
