"""Lays out Markdown as a terminal's lines. rich's own layout renumbers lists, and cuts off what is too wide."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Literal

from markdown_it.tree import SyntaxTreeNode
from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

from tokenleap.cli.markdown_parser import cells, parse_blocks, parse_line
from tokenleap.reporting import printable

_STYLES = {"em": "italic", "strong": "bold", "s": "strike"}
_MIN_WIDTH = 8  # Text is never wrapped more narrowly than this.
_GAP = " │ "


def markdown_lines(text: str, console: Console) -> list[Text]:
    """Control characters are escaped as each piece of text leaves the parser."""
    lines: list[Text] = []
    for block in parse_blocks(text):
        lines += [Text()] * bool(lines) + [*_block(block, console, console.width)]
    return lines


def _block(node: SyntaxTreeNode, console: Console, width: int) -> Iterator[Text]:
    if node.type in ("paragraph", "heading"):
        for line in node.content.split("\n"):
            yield from _wrapped(_inline(line, "bold underline" if node.type == "heading" else ""), console, width)
    elif node.type == "fence":
        for code in _code(printable(node.info).strip(), printable(node.content).removesuffix("\n")):
            yield from _wrapped(code, console, width)
    elif node.type == "table":
        yield from _table(node.content.split("\n"), console, width)
    elif node.type == "hr":
        yield Text("─" * width, "dim")
    elif node.type == "blockquote":
        yield from _prefixed(node.children, "▌ ", "▌ ", console, width)
    elif node.type == "list_item":
        marker = "• " if node.markup == "*" else f"{node.info}{node.markup} "
        yield from _prefixed(node.children, marker, " " * len(marker), console, width)
    else:
        for item in node.children:
            yield from _block(item, console, width)


def _prefixed(nodes: Sequence[SyntaxTreeNode], first: str, rest: str, console: Console, width: int) -> Iterator[Text]:
    lines: list[Text] = []
    for index, node in enumerate(nodes):
        if index and node.type == nodes[index - 1].type:
            lines.append(Text())
        lines += _block(node, console, width - len(first))
    for index, line in enumerate(lines or [Text()]):
        yield Text.assemble(rest if index else first, line)


def _wrapped(line: Text, console: Console, width: int) -> list[Text]:
    lines = list(line.wrap(console, max(width, _MIN_WIDTH), justify="default", overflow="fold", no_wrap=False))
    for each in lines:
        each.rstrip()
    return lines


def _inline(line: str, style: str = "") -> Text:
    text, styles = Text(), [style]
    for token in parse_line(line):
        if token.nesting == 1:
            styles.append(_STYLES[token.tag])
        elif token.nesting == -1:
            styles.pop()
        elif token.type == "link":
            text.append_text(_inline(token.content, " ".join([*styles, "underline"])))
            text.append(f" ({printable(str(token.attrs['href']))})", "blue")
        else:
            own = ["bold cyan"] if token.type == "code_inline" else []
            text.append(printable(token.content), " ".join(styles + own).strip())
    return text


def _code(info: str, code: str) -> list[Text]:
    code = code.expandtabs()
    text = Syntax("", info.partition(" ")[0] or "text", theme="ansi_dark").highlight(code)
    text.remove_suffix("\n")
    if text.plain != code:  # Some lexers drop what they cannot read.
        text = Text(code)
    return [Text(info, "dim")] * bool(info) + list(text.split("\n", allow_blank=True))


def _table(lines: Sequence[str], console: Console, width: int) -> Iterator[Text]:
    header, rule, *body = lines
    rows = [[_inline(cell.expandtabs(), "bold") for cell in cells(header)]]
    rows += [[_inline(cell.expandtabs()) for cell in cells(row)] for row in body]
    widths = [max(cell.cell_len for cell in column) for column in zip_longest(*rows, fillvalue=Text())]
    room = width - len(_GAP) * (len(widths) - 1)
    caps = (cap for cap in range(width, _MIN_WIDTH - 1, -1) if sum(min(each, cap) for each in widths) <= room)
    if not widths or (cap := next(caps, None)) is None:  # The columns do not fit, so the rows are shown as written.
        yield from (piece for line in lines for piece in _wrapped(_inline(line), console, width))
        return
    widths = [min(each, cap) for each in widths]
    sides = [_side(mark) for mark in cells(rule)] + [_side("")] * len(widths)
    for index, row in enumerate(rows):
        columns = [_wrapped(cell, console, cap) for cell in row] + [[Text()]] * (len(widths) - len(row))
        for pieces in zip_longest(*columns, fillvalue=Text()):
            aligned = [piece.copy() for piece in pieces]
            for piece, side, size in zip(aligned, sides, widths, strict=False):
                piece.align(side, size)
            yield Text.assemble((_GAP, "dim")).join(aligned)
        if index == 0:
            yield Text("─┼─".join("─" * size for size in widths), "dim")


def _side(mark: str) -> Literal["left", "center", "right"]:
    return "left" if not mark.endswith(":") else "center" if mark.startswith(":") else "right"
