"""Markdown as models write it: markdown-it's parser, without the rules that would eat what a model meant.

CommonMark reads `2*3*4` and `__init__` as emphasis, hides `[1]: URL`, and takes the backslash from `\\(`. Here a mark
is markup only where it can hardly be anything else. Entities, escapes, HTML, references and underscores are plain text.
The page's `markdown.js` has the same rules, and `tests/support/markdown_cases.py` holds both to them.
"""

import re
from collections.abc import Callable
from functools import partial

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis, strikethrough
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

_BlockRule = Callable[[StateBlock, int, int, bool], bool]

# markdown-it drops whatever is nested more than 20 levels deep, so deeper lists and quotes stay text.
_MAX_LEVEL = 16
_FENCE = re.compile(r"```|~{3,}\s*\w*\s*$")  # Python underlines a traceback with `~~~^^^`.
_HEADING = re.compile(r"#{1,6}[ \t]+(\S.*)")
_QUOTE = re.compile(r">(\s|$)")  # Neither `>>> 1` nor `>= 2` is a quote.
_UNDER_HEADER = re.compile(r"(?=.*\|)(?=.*-)[\s|:-]+$")
_CELL = re.compile(r"((?:\\\||(?<!`)(`+)(?!`).{1,2000}?(?<!`)\2(?!`)|[^|])*)(?:\||$)")

_UNSPACED = "\u2e80-\u9fff\uac00-\ud7af\uff00-\uffef"  # These scripts put no spaces around a bold word.
_OPENS = re.compile(
    rf"""(?:(?<!\S)|(?<=[(\["'“‘—*~])(?=[*~]+[\w`])|(?<=[{_UNSPACED}])(?=\*\*|~~))(?:\*++|~++)[^\s.,;:/)\]]"""
)
_CLOSES = re.compile(
    rf"""(?<![\s(\[{{/^\\])(?:(?:\*++|~++)(?:$|[\s*~—]|['’]s\b|-[^\W\d]|[.,;:!?)\]"'”’…]++(?!\w))"""
    rf"""|(?:\*\*++|~~)[{_UNSPACED}])"""
)
_LINK = re.compile(r"!?\[([^\[\]]{1,500})\]\((https?://(?:[^\s()]|\([^\s()]*\)){1,2000})\)")


def parse_blocks(text: str) -> list[SyntaxTreeNode]:
    """A paragraph or a heading has its text in `content`, and a table has its lines there."""
    return SyntaxTreeNode(_PARSER.parse(text)).children


def parse_line(line: str) -> list[Token]:
    """Marks never pair across lines. A link is one token, with its label as `content`."""
    return _PARSER.inline.parse(line, _PARSER, {}, []) or []


def cells(row: str) -> list[str]:
    """A bar in code does not end its cell."""
    row = row.strip().removeprefix("|")
    return [cell[1].strip().replace("\\|", "|") for cell in _CELL.finditer(row) if cell[0]]


def _line(state: StateBlock, index: int) -> str:
    return state.src[state.bMarks[index] + state.tShift[index] : state.eMarks[index]]


def _push(state: StateBlock, kind: str, start: int, end: int, content: str) -> None:
    token = state.push(kind, "", 0)
    token.map, token.content, state.line = [start, end], content, end


def _paragraph(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keeps the indentation, which may be that of code without a fence."""
    rules_block.paragraph(state, start, end, silent)
    del state.tokens[-3:]
    _push(state, "paragraph", start, state.line, state.getLines(start, state.line, state.blkIndent, False))
    return True


def _indented(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return state.sCount[start] - state.blkIndent >= 4 and _paragraph(state, start, end, silent)


def _heading(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    heading = _HEADING.match(_line(state, start))
    if heading and not silent:
        _push(state, "heading", start, start + 1, heading[1])
    return bool(heading)


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Replaces the library's rule, which drops the cells that a row has beyond its header's."""

    def is_row(index: int) -> bool:
        return index < end and state.sCount[index] >= state.blkIndent and "|" in _line(state, index)

    if not (is_row(start) and is_row(start + 1) and _UNDER_HEADER.match(_line(state, start + 1))):
        return False
    if not silent:
        last = next(index for index in range(start, end + 1) if not is_row(index))
        _push(state, "table", start, last, "\n".join(_line(state, index) for index in range(start, last)))
    return True


def _fence(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return bool(_FENCE.match(_line(state, start))) and rules_block.fence(state, start, end, silent)


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    if state.level >= _MAX_LEVEL or not _QUOTE.match(_line(state, start)):
        return False
    if silent:
        return True
    last = next((index for index in range(start, end) if not _QUOTE.match(_line(state, index))), end)
    # The paragraph rule reads up to `lineMax`, and would otherwise go on past the quote's end.
    line_max, state.lineMax = state.lineMax, last
    found = rules_block.blockquote(state, start, last, silent)
    state.lineMax = line_max
    return found


def _list(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return state.level < _MAX_LEVEL and rules_block.list_block(state, start, end, silent)


def _marks(tokenize: Callable[[StateInline, bool], bool], state: StateInline, silent: bool) -> bool:
    """Lets a run of stars or tildes open a span only before a word, and close one only after it."""
    start, known = state.pos, len(state.delimiters)
    if state.src[start] == "_" or not tokenize(state, silent):
        return False
    is_mark = state.pos - start <= (3 if state.src[start] == "*" else 2)
    opens, closes = (is_mark and bool(rule.match(state.src, start)) for rule in (_OPENS, _CLOSES))
    for delimiter in state.delimiters[known:]:
        delimiter.open, delimiter.close = opens, closes
    return True


def _link(state: StateInline, silent: bool) -> bool:
    if not (link := _LINK.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("link", "a", 0)
        token.content, token.attrs = link[1], {"href": link[2]}
    state.pos = link.end()
    return True


def _parser() -> MarkdownIt:
    parser = MarkdownIt("zero").enable(["backticks", "hr"])
    rules: dict[str, _BlockRule] = {
        "table": _table,
        "fence": _fence,
        "blockquote": _quote,
        "list": _list,
        "heading": _heading,
    }
    for name, rule in rules.items():
        ends = ["paragraph"] if name in ("table", "list") else ["paragraph", "list"]
        parser.block.ruler.at(name, rule, {"alt": ends})
    parser.block.ruler.at("code", _indented)
    parser.block.ruler.at("paragraph", _paragraph)
    parser.inline.ruler.at("emphasis", partial(_marks, emphasis.tokenize))
    parser.inline.ruler.at("strikethrough", partial(_marks, strikethrough.tokenize))
    parser.inline.ruler.at("link", _link)
    return parser.enable([*rules, "code", "emphasis", "strikethrough", "link"])


_PARSER = _parser()
