"""Chooses which parts of a grammar are lexemes.

GBNF has no lexer. llguidance has one, which finds a lexeme's tokens hundreds of times as fast as its parser finds those
of single characters. But the lexer is greedy: it goes on while any lexeme that may come here can take the next
character, even if another is whole and that character may follow it. So lexemes start as large as they can be, and any
that could take a character from what follows another, or itself, is split into its parts, until none can.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby

from tokenleap.engine.gbnf.expressions import Expression, Expressions, Kind
from tokenleap.engine.gbnf.overlaps import Overlaps, union


class Lexemes:
    def __init__(self, rules: Mapping[str, Expression], make: Expressions) -> None:
        self._rules, self._make = rules, make
        self._split: set[Expression] = set()
        if not rules["root"].is_regular:  # Otherwise it is one lexeme, which nothing follows.
            overlaps = Overlaps(make)
            while greedy := _Places(self, rules, make).greedy_lexemes(overlaps):
                self._split |= greedy

    def __contains__(self, expression: Expression) -> bool:
        return expression.is_regular and expression not in self._split

    def parts(self, expression: Expression) -> list[Expression]:
        """Of an expression that is no lexeme. Neighbours that can be one lexeme are joined."""
        if expression.kind not in (Kind.SEQUENCE, Kind.CHOICE):
            return list(expression.parts)
        self._make.spend(len(expression.parts))
        join = self._make.sequence if expression.kind is Kind.SEQUENCE else self._make.choice
        parts = []
        for are_lexemes, group in groupby(expression.parts, self.__contains__):
            run = list(group)
            parts += [joined] if are_lexemes and (joined := join(run)) in self else run
        return parts


class _Places:
    """The grammar as a graph of places, joined by lexemes and by empty steps.

    The end of a rule leads to all of its uses, so the graph has every path of the grammar, and some more.
    """

    def __init__(self, lexemes: Lexemes, rules: Mapping[str, Expression], make: Expressions) -> None:
        self._lexemes, self._make = lexemes, make
        self._empty_steps: list[list[int]] = []
        self._reads: list[list[tuple[Expression, int]]] = []  # From each place, lexemes and tokens lead to others.
        self._next: dict[int, frozenset[tuple[Expression, int]]] = {}
        self._ends: dict[str, tuple[int, int]] = {}
        self._unbuilt: list[str] = []
        self._start = self._ends_of("root")[0]
        for name in self._unbuilt:
            start, end = self._ends[name]
            self._empty_steps[self._add(rules[name], start)].append(end)

    def greedy_lexemes(self, overlaps: Overlaps) -> set[Expression]:
        """Walks the pairs of places that one text can reach, and compares the lexemes that come next from each."""
        greedy, pairs = set(), [(self._reads_from(self._start),) * 2]
        seen = set(pairs)
        for reads, others in pairs:
            self._make.spend(len(reads) * len(others))
            for (one, place), (other, others_place) in _rivals(reads, others, overlaps):
                following, shared = self._reads_from(place), one is other
                self._make.spend(len(following))
                wanted = union(overlaps.first(each) for each, _ in following)
                if following and one.is_regular and (one is not other or wanted & overlaps.anywhere(one)):
                    shared, goes_on = overlaps.of(one, other)
                    if goes_on & wanted:
                        greedy.add(other)
                if shared and (pair := (following, self._reads_from(others_place))) not in seen:
                    seen.add(pair)
                    pairs.append(pair)
        return greedy

    def _place(self) -> int:
        self._make.spend(2)
        self._empty_steps.append([])
        self._reads.append([])
        return len(self._reads) - 1

    def _ends_of(self, name: str) -> tuple[int, int]:
        if name not in self._ends:
            self._ends[name] = self._place(), self._place()
            self._unbuilt.append(name)
        return self._ends[name]

    def _add(self, expression: Expression, start: int) -> int:
        """Returns the place at the expression's end. No step leads back to `start`, or on from that end."""
        steps, end = self._empty_steps, self._place()
        if expression in self._lexemes or expression.kind is Kind.TOKEN:
            self._reads[start].append((expression, end))
            steps[start] += [end] * expression.may_be_empty
        elif expression.kind is Kind.RULE:
            first, last = self._ends_of(expression.text)
            steps[start].append(first)
            steps[last].append(end)
        elif expression.kind is Kind.SEQUENCE:
            for part in self._lexemes.parts(expression):
                start = self._add(part, start)
            steps[start].append(end)
        elif expression.kind is Kind.CHOICE:
            for option in self._lexemes.parts(expression):
                steps[self._add(option, start)].append(end)
        else:
            first = self._place()
            steps[start] += [first, end] if expression.low == 0 else [first]
            steps[self._add(expression.parts[0], first)] += [end] if expression.high == 1 else [end, first]
        return end

    def _reads_from(self, place: int) -> frozenset[tuple[Expression, int]]:
        if place not in self._next:
            reached, seen = [place], {place}
            for each in reached:
                self._make.spend(1 + len(self._empty_steps[each]) + len(self._reads[each]))
                reached += [other for other in self._empty_steps[each] if other not in seen]
                seen.update(self._empty_steps[each])
            self._next[place] = frozenset(read for each in reached for read in self._reads[each])
        return self._next[place]


def _rivals(
    reads: frozenset[tuple[Expression, int]], others: frozenset[tuple[Expression, int]], overlaps: Overlaps
) -> Iterator[tuple[tuple[Expression, int], tuple[Expression, int]]]:
    """The pairs that can begin with the same character, or are the same token."""
    for read in reads:
        first = overlaps.first(read[0])
        yield from ((read, other) for other in others if other[0] is read[0] or first & overlaps.first(other[0]))
