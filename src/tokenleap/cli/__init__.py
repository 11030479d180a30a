"""The `tokenleap` command. Its modules import the engine only once a command runs, so that `--help` is quick."""

import os
import sys

import typer

from tokenleap.cli import bench, cache, daemon, inspect, run, serve, train
from tokenleap.cli.terminal import printable, show_notes
from tokenleap.errors import TokenleapError

app = typer.Typer(
    help="Local language models with exact speculative decoding.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(serve.serve)
app.command()(train.train)
app.command()(bench.bench)
app.command()(inspect.inspect)
app.command()(daemon.draft_daemon)
app.command()(cache.cache)


def main() -> None:
    # numpy's BLAS is never given real work here, and its idle threads would spin on the pool's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    show_notes()
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="tokenleap", standalone_mode=False)
    except TokenleapError as error:
        status = _fail(str(error), 1)
    except MemoryError:
        status = _fail("out of memory; use a smaller quantisation or context", 1)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except OSError as error:
        status = _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error; its class is not public in every release of typer
            raise
        status = _fail(error.format_message(), 2)
    sys.exit(status)


def _fail(message: str, status: int) -> int:
    print(f"error: {' '.join(printable(message).splitlines())}", file=sys.stderr)
    return status
