"""Notes and progress for the person waiting. Notes go to the `tokenleap` logger; bars are drawn only on a terminal."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("tokenleap")


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances a bar on standard error."""
    if sys.stderr is None or not sys.stderr.isatty():
        log.info("%s", description)
        yield lambda amount: None
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda amount: bar.advance(task, amount)


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
