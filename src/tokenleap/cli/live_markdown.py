"""Renders Markdown in a terminal while it is being written."""

import time

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments

_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])  # rich would drop HTML
_MIN_PAUSE_SECONDS = 0.05
_PAUSE_PER_COST = 20  # drawing holds up the engine, so it gets a twentieth of the time at most


class LiveMarkdown:
    """Finished blocks are printed once, and so can scroll away. Only the last is drawn again as it grows."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._text, self._style = "", "none"
        self._has_printed = False
        self._due = 0.0

    def __enter__(self) -> "LiveMarkdown":
        self._live.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._live.update(Segments([]))
        self._live.stop()
        self._print(self._text)

    def add(self, text: str, style: str) -> None:
        if not text:
            return
        if style != self._style:
            self._live.update(Segments([]))
            self._print(self._text)
            self._text, self._style = "", style
        self._text += text
        if (started := time.monotonic()) >= self._due:
            self._draw()
            now = time.monotonic()
            self._due = now + max(_MIN_PAUSE_SECONDS, _PAUSE_PER_COST * (now - started))

    def _draw(self) -> None:
        lines = self._text.split("\n")
        # An unfinished line may yet join the block before it: "2" may become an item of a list.
        blocks = [token.map[0] for token in _PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
        last = blocks[-1] if blocks else 0
        finished, self._text = "\n".join(lines[:last]), "\n".join(lines[last:])
        shown = self._lines(self._text, after_another=self._has_printed or bool(finished.strip()))
        in_view = shown[-max(self._console.height - 2, 1) :]
        self._live.update(Segments([segment for line in in_view for segment in line][:-1]))
        self._print(finished)
        self._live.refresh()

    def _print(self, text: str) -> None:
        if lines := self._lines(text, after_another=self._has_printed):
            self._console.print(Segments(segment for line in lines for segment in line), end="")
            self._has_printed = True

    def _lines(self, text: str, *, after_another: bool) -> list[list[Segment]]:
        """With no padding, which would wrap in a narrower window, and be copied with the text."""
        markdown = Markdown("", style=self._style, hyperlinks=False, code_theme="ansi_dark")
        markdown.parsed = _PARSER.parse(text)
        for token in (child for block in markdown.parsed for child in block.children or ()):
            token.type = token.type.replace("softbreak", "hardbreak")  # a model's lines are meant as lines
        lines = [_trimmed(line) for line in self._console.render_lines(markdown, pad=False)]
        filled = [index for index, line in enumerate(lines) if line]
        kept = [list[Segment]()] * after_another + lines[filled[0] : filled[-1] + 1] if filled else []
        return [[*line, Segment.line()] for line in kept]


def _trimmed(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip():
        line = line[:-1]
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else []
