"""Compares the texts that two regular expressions match, by running automata for both side by side."""

from collections.abc import Iterable, Iterator
from functools import cache, reduce
from operator import or_
from typing import NamedTuple, TypeAlias

from tokenleap.engine.gbnf.expressions import Expression, Expressions, Kind

_MAX_COUNTED = 8  # A longer repeat is taken to be endless. That can only find more overlaps, which is safe.
# A set of characters has a bit for each stretch of code points that the grammar does not divide.
Characters: TypeAlias = int
_Rest: TypeAlias = tuple[Expression, ...]  # These expressions are yet to be matched, in order.
_State: TypeAlias = frozenset[_Rest]


class Overlap(NamedTuple):
    shared: bool  # Some text that is not empty matches both.
    goes_on: Characters  # The second can take these characters after a text that matches the first.


class Overlaps:
    def __init__(self, make: Expressions) -> None:
        self._make = make
        bounds = sorted({bound for each in make.made.values() for pair in each.ranges for bound in pair})
        self._bits = {bound: 1 << index for index, bound in enumerate(bounds)}
        self.first, self.anywhere, self.of = cache(self._first), cache(self._anywhere), cache(self._of)
        self._steps, self._moves = cache(self._steps_of), cache(self._moves_of)

    def _first(self, expression: Expression) -> Characters:
        return union(characters for characters, _ in self._steps(expression)) if expression.is_regular else 0

    def _anywhere(self, expression: Expression) -> Characters:
        return self.first(expression) if expression.ranges else union(map(self.anywhere, expression.parts))

    def _of(self, one: Expression, other: Expression) -> Overlap:
        shared, goes_on, seen = False, 0, set()
        pairs = [(frozenset[_Rest]([(one,)]), frozenset[_Rest]([(other,)]))]
        for state, others_state in pairs:
            self._make.spend(len(self._moves(state)) * len(self._moves(others_state)))
            for characters, after in self._moves(state):
                for others_characters, others_after in self._moves(others_state):
                    if characters & others_characters and (pair := (after, others_after)) not in seen:
                        seen.add(pair)
                        pairs.append(pair)
                        if _accepts(after):
                            shared |= _accepts(others_after)
                            goes_on |= union(each for each, _ in self._moves(others_after))
        return Overlap(shared, goes_on)

    def _moves_of(self, state: _State) -> list[tuple[Characters, _State]]:
        """The states that one more character leads to. No character is in two moves."""
        by_characters: dict[Characters, set[_Rest]] = {}
        for rest in state:
            for characters, after in self._steps_through(rest):
                by_characters.setdefault(characters, set()).add(after)
        moves: list[tuple[Characters, _State]] = []
        for characters, rests in sorted(by_characters.items(), key=lambda item: item[0]):
            self._make.spend(4 + len(moves) + len(state) // 4)
            within = [(known & characters, after | rests) for known, after in moves if known & characters]
            without = [(known & ~characters, after) for known, after in moves]
            new = (characters & ~union(known for known, _ in within), frozenset(rests))
            moves = [move for move in (*within, *without, new) if move[0]]
        return moves

    def _steps_through(self, rest: _Rest) -> Iterator[tuple[Characters, _Rest]]:
        for index, expression in enumerate(rest):
            self._make.spend(len(self._steps(expression)) * (2 + len(rest) // 16))
            for characters, after in self._steps(expression):
                yield characters, after + rest[index + 1 :]
            if not expression.may_be_empty:
                return

    def _steps_of(self, expression: Expression) -> list[tuple[Characters, _Rest]]:
        """The ways in which it can take its first character, each with what is then left of it."""
        if expression.kind is Kind.CHARACTER:
            return [(union(self._bits[high] - self._bits[low] for low, high in expression.ranges), ())]
        if expression.kind is Kind.SEQUENCE:
            return [*self._steps_through(expression.parts)]
        if expression.kind is Kind.CHOICE:
            return [step for option in expression.parts for step in self._steps_through((option,))]
        (part,), low, high = expression.parts, expression.low, expression.high
        if high is None or high > _MAX_COUNTED:
            again = self._make.repeat(part, 0, None)
        else:
            again = self._make.repeat(part, max(low - 1, 0), high - 1)
        return [(characters, (*after, again)) for characters, after in self._steps_through((part,))]


def union(sets: Iterable[Characters]) -> Characters:
    return reduce(or_, sets, 0)


def _accepts(state: _State) -> bool:
    return any(all(expression.may_be_empty for expression in rest) for rest in state)
