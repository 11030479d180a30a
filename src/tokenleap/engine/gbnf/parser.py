"""Reads GBNF. A rule ends where the next begins, so line ends may stand in more places than llama.cpp allows."""

import re
from collections.abc import Iterable, Iterator
from typing import NoReturn

from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.gbnf.expressions import MAX_DEPTH, Expression, Expressions, Ranges
from tokenleap.errors import OptionError

_SPACE = r"(?:\s++|\#[^\r\n]*+)*+"
_HEAD = r"(?P<head>[\w-]++)[ \t]*+::="
_LEXEME = re.compile(
    rf"""{_SPACE}(?P<lexeme>
        {_HEAD}
      | (?P<name>[\w-]+)
      | "(?P<literal>(?:[^"\\]++|\\.)*+)"
      | \[(?P<set>(?:[^\]\\]++|\\.)*+)\]
      | (?P<token>!?<[^>\s]+>)
      | \{{\s*(?P<low>[0-9]{{1,9}})\s*(?P<comma>,\s*(?P<high>[0-9]{{1,9}})?\s*)?\}}
      | . | \Z
    )""",
    re.VERBOSE | re.DOTALL,
)
_BEGINS_WITH_A_RULE = re.compile(_SPACE + _HEAD)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_TOKEN_IDS = re.compile(r"<\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]>")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{each: each for each in '\\"[]-'}}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_END = 0x110000
_SURROGATES = (0xD800, 0xE000)


def is_gbnf(text: str) -> bool:
    return bool(_BEGINS_WITH_A_RULE.match(text))


class Parser:
    def __init__(self, text: str, tokenizer: Tokenizer, make: Expressions) -> None:
        self._text, self._tokenizer, self._make = text, tokenizer, make
        self._lexemes = _LEXEME.finditer(text)
        self._next = next(self._lexemes)
        self._used: dict[str, re.Match[str]] = {}

    def rules(self) -> dict[str, Expression]:
        """As in llama.cpp, the last of several rules with one name counts."""
        rules = {}
        while self._next["lexeme"]:
            if not (name := self._next["head"]):
                self._refuse(f"{self._next['lexeme']!r:.40} is out of place")
            self._take()
            rules[name] = self._choice(0)
        for name, where in self._used.items():
            if name not in rules:
                self._refuse(f"the rule {name:.80} is not defined", where)
        if "root" not in rules:
            raise OptionError("the grammar has no rule named root, which is where GBNF starts")
        return rules

    def _take(self) -> None:
        self._make.spend(16 if self._next["head"] else 4)
        self._next = next(self._lexemes, self._next)

    def _refuse(self, cause: str, where: re.Match[str] | None = None) -> NoReturn:
        line = self._text.count("\n", 0, (where or self._next).start("lexeme")) + 1
        raise OptionError(f"the grammar is not valid GBNF: on line {line}, {cause}")

    def _choice(self, depth: int) -> Expression:
        options = [self._make.sequence(self._items(depth))]
        while self._next["lexeme"] == "|":
            self._take()
            options.append(self._make.sequence(self._items(depth)))
        return self._make.choice(options)

    def _items(self, depth: int) -> Iterator[Expression]:
        while self._next["lexeme"] not in ("|", ")", "") and not self._next["head"]:
            item = self._item(depth)
            while counts := self._counts():
                self._take()
                item = self._make.repeat(item, *counts)
                self._check_depth(item.depth)
            self._check_depth(item.depth)
            yield item

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self._refuse(f"a rule is nested deeper than the limit of {MAX_DEPTH}")

    def _counts(self) -> tuple[int, int | None] | None:
        found = self._next
        if not found["low"]:
            return _COUNTS.get(found["lexeme"])
        low = int(found["low"])
        high = int(found["high"]) if found["high"] else None if found["comma"] else low
        if high is not None and high < low:
            self._refuse(f"{found['lexeme']:.40} has its larger count first")
        return low, high

    def _item(self, depth: int) -> Expression:
        found, make = self._next, self._make
        if found["lexeme"] == "(":
            self._check_depth(depth + 1)
            self._take()
            item = self._choice(depth + 1)
            if self._next["lexeme"] != ")":
                self._refuse("a ( is not closed", found)
        elif found["name"]:
            self._used.setdefault(found["name"], found)
            item = make.rule(found["name"])
        elif found["literal"] is not None:
            codes = (self._code(each[0]) for each in re.finditer(_CHARACTER, found["literal"], re.DOTALL))
            item = make.sequence(make.character(((code, code + 1),)) for code in codes)
        elif found["set"] is not None:
            item = make.character(self._ranges(found["set"]))
        elif found["token"]:
            item = make.token(self._token(found["token"]))
        elif found["lexeme"] == ".":
            item = make.character(_others([_SURROGATES]))
        else:
            fault = "not closed" if found["lexeme"] in ('"', "[") else "out of place"
            self._refuse(f"{found['lexeme']!r:.40} is {fault}")
        self._take()
        return item

    def _code(self, written: str) -> int:
        if len(written) == 2 and written[1] not in _ESCAPES:
            self._refuse(f"{written!r} is not an escape that GBNF has")
        code = int(written[2:], 16) if len(written) > 2 else ord(_ESCAPES[written[1]] if written[1:] else written)
        if code >= _END or code in range(*_SURROGATES):
            self._refuse(f"{written!r} is not a Unicode character")
        return code

    def _ranges(self, written: str) -> Ranges:
        self._make.spend(len(written))
        ranges = []
        for first, last in _RANGE.findall(written.removeprefix("^")):
            ranges.append((self._code(first), self._code(last or first) + 1))
            if ranges[-1][1] <= ranges[-1][0]:
                self._refuse(f"the range {first + '-' + last!r} runs backwards")
        excluded = ranges if written.startswith("^") else _others(ranges)
        if not (allowed := _others([*excluded, _SURROGATES])):
            self._refuse(f"{self._next['lexeme']!r:.40} has no character")
        return allowed

    def _token(self, written: str) -> str:
        name = written.removeprefix("!")
        ids = listed[1] if (listed := _TOKEN_IDS.fullmatch(name)) else self._tokenizer.vocabulary.get(name)
        if ids is None:
            self._refuse(f"{name!r:.80} is not a token of this model")
        return f"<[{'^' * (name != written)}{ids}]>"


def _others(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The code points that are in none of the ranges."""
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (_END, _END)]:
        if start < low:
            gaps.append((start, low))
        start = max(start, high)
    return tuple(gaps)
