"""Writes a GBNF grammar in Lark, so that it allows the same texts."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.gbnf.expressions import Expression, Expressions, Kind
from tokenleap.engine.gbnf.lexemes import Lexemes
from tokenleap.engine.gbnf.parser import Parser
from tokenleap.engine.grammar_builder import quoted


def lark_of(gbnf: str, tokenizer: Tokenizer) -> str:
    make = Expressions()
    rules = {name: _as_loop(name, body, make) for name, body in Parser(gbnf, tokenizer, make).rules().items()}
    rules = _with_regular_rules_inlined(rules, make)
    return _Writer(rules, Lexemes(rules, make)).source()


def _as_loop(name: str, body: Expression, make: Expressions) -> Expression:
    """`ws ::= (" " ws)?` becomes `" "*`. As a recursion, it would take llguidance's parser longer at every turn."""

    def ways(expression: Expression) -> tuple[list[Expression], list[Expression]]:
        """Those that end in the rule itself, without that end, and the others."""
        if expression is make.rule(name):
            return [make.sequence([])], []
        options = expression.parts
        if expression.kind is Kind.REPEAT and (expression.low, expression.high) == (0, 1):
            options += (make.sequence([]),)
        elif expression.kind is Kind.SEQUENCE and not expression.is_regular:
            *start, last = expression.parts
            again, out = ([make.sequence([*start, make.choice(each)])] if each else [] for each in ways(last))
            return again, out
        elif expression.kind is not Kind.CHOICE or expression.is_regular:
            return [], [expression]
        found = [ways(option) for option in options]
        return [way for again, _ in found for way in again], [way for _, out in found for way in out]

    again, out = ways(body)
    return make.sequence([make.repeat(make.choice(again), 0, None), make.choice(out)]) if again and out else body


def _with_regular_rules_inlined(rules: Mapping[str, Expression], make: Expressions) -> dict[str, Expression]:
    regular: dict[str, Expression] = {}

    def inlined(expression: Expression) -> Expression:
        if expression.kind is Kind.RULE:
            return regular.get(expression.text, expression)
        return expression if expression.is_regular else make.with_parts(expression, map(inlined, expression.parts))

    order = TopologicalSorter({name: [*_references(body)] for name, body in rules.items()})
    with suppress(CycleError):  # The rules that reach no cycle are still given.
        order.prepare()
    while ready := order.get_ready():
        regular |= {name: body for name in ready if (body := inlined(rules[name])).is_regular}
        order.done(*ready)
    return {name: inlined(body) for name, body in rules.items()}


def _references(expression: Expression) -> Iterator[str]:
    if expression.kind is Kind.RULE:
        yield expression.text
    elif not expression.is_regular:
        for part in expression.parts:
            yield from _references(part)


class _Writer:
    """Each expression gets a line of its own, since llguidance limits the nesting within a line."""

    def __init__(self, rules: Mapping[str, Expression], lexemes: Lexemes) -> None:
        self._rules, self._lexemes = rules, lexemes
        self._names: dict[tuple[Expression, bool], str] = {}
        self._named: list[tuple[Expression, bool]] = []

    def source(self) -> str:
        lines = [f"start: {self._name(self._rules['root'], in_lexeme=False)}"]
        for expression, is_lexeme in self._named:
            lines.append(f"{self._names[expression, is_lexeme]}: {self._body(expression, is_lexeme)}")
        return "\n".join(lines)

    def _name(self, expression: Expression, *, in_lexeme: bool) -> str:
        key = expression, in_lexeme or expression in self._lexemes
        if key not in self._names:
            self._names[key] = f"{'L' if key[1] else 'r'}{len(self._names)}"
            self._named.append(key)
        return self._names[key]

    def _body(self, expression: Expression, is_lexeme: bool) -> str:
        if is_lexeme and (text := _literal(expression)) is not None:
            return quoted(text)
        if expression.kind is Kind.CHARACTER:
            ranges = (rf"\x{{{low:x}}}-\x{{{high - 1:x}}}" for low, high in expression.ranges)
            return f"/[{''.join(ranges)}]/"
        if expression.kind is Kind.TOKEN:
            return expression.text
        if expression.kind is Kind.RULE:
            return self._name(self._rules[expression.text], in_lexeme=False)
        parts = expression.parts if is_lexeme else self._lexemes.parts(expression)
        names = [self._name(part, in_lexeme=is_lexeme) for part in parts]
        if expression.kind is Kind.REPEAT:
            return f"{names[0]}{{{expression.low},{expression.high or ''}}}"
        return (" | " if expression.kind is Kind.CHOICE else " ").join(names)


def _literal(expression: Expression) -> str | None:
    """The text of an expression that is a row of fixed characters."""
    parts = expression.parts if expression.kind is Kind.SEQUENCE else [expression]
    if all(len(part.ranges) == 1 and part.ranges[0][1] - part.ranges[0][0] == 1 for part in parts):
        return "".join(chr(part.ranges[0][0]) for part in parts)
    return None
