"""The parts of a grammar. Equal parts are one object, so they compare and hash at once however large they are."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from tokenleap.errors import OptionError

MAX_DEPTH = 100
MAX_STEPS = 500_000  # They take under a second.
Ranges: TypeAlias = tuple[tuple[int, int], ...]  # Each has a first code point, and one past its last.


class Kind(Enum):
    CHARACTER = auto()
    SEQUENCE = auto()
    CHOICE = auto()
    REPEAT = auto()
    RULE = auto()
    TOKEN = auto()


@dataclass(frozen=True, eq=False)
class Expression:
    kind: Kind
    parts: tuple["Expression", ...]
    ranges: Ranges  # A character is any of these.
    text: str  # It is a rule's name, or a token as Lark writes it.
    low: int
    high: int | None  # A repeat with None has no upper bound.
    depth: int
    is_regular: bool  # It refers to no rule and no token, and is shallow enough to be one lexeme.
    may_be_empty: bool  # It is known only for a regular expression.


class Expressions:
    """Makes one grammar's expressions, and counts all the work that is done on that grammar."""

    def __init__(self) -> None:
        self.made: dict[tuple[object, ...], Expression] = {}
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise OptionError(f"the grammar takes more than the limit of {MAX_STEPS:,} steps to translate; simplify it")

    def character(self, ranges: Ranges) -> Expression:
        return self._make(Kind.CHARACTER, ranges=ranges)

    def sequence(self, parts: Iterable[Expression]) -> Expression:
        parts = tuple(parts)
        return parts[0] if len(parts) == 1 else self._make(Kind.SEQUENCE, parts)

    def choice(self, options: Iterable[Expression]) -> Expression:
        options = tuple(dict.fromkeys(options))
        return options[0] if len(options) == 1 else self._make(Kind.CHOICE, options)

    def repeat(self, part: Expression, low: int, high: int | None) -> Expression:
        return self.sequence([]) if high == 0 else self._make(Kind.REPEAT, (part,), low=low, high=high)

    def rule(self, name: str) -> Expression:
        return self._make(Kind.RULE, text=name)

    def token(self, spelling: str) -> Expression:
        return self._make(Kind.TOKEN, text=spelling)

    def with_parts(self, whole: Expression, parts: Iterable[Expression]) -> Expression:
        return self._make(whole.kind, tuple(parts), whole.ranges, whole.text, whole.low, whole.high)

    def _make(
        self,
        kind: Kind,
        parts: tuple[Expression, ...] = (),
        ranges: Ranges = (),
        text: str = "",
        low: int = 0,
        high: int | None = None,
    ) -> Expression:
        self.spend(1 + len(ranges))
        if known := self.made.get(key := (kind, parts, ranges, text, low, high)):
            return known
        self.spend(4)
        depth = 1 + max((part.depth for part in parts), default=0)
        is_regular = not text and depth <= MAX_DEPTH and all(part.is_regular for part in parts)
        may_be_empty = (all if kind is Kind.SEQUENCE else any)(part.may_be_empty for part in parts)
        may_be_empty |= kind is Kind.REPEAT and low == 0
        self.made[key] = made = Expression(*key, depth, is_regular, may_be_empty)
        return made
