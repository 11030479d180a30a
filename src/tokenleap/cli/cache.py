"""`tokenleap cache`: lists or clears the packed weights."""

from datetime import datetime
from typing import Annotated

from typer import Option

from tokenleap.cli.terminal import print_table
from tokenleap.reporting import format_bytes


def cache(clear: Annotated[bool, Option("--clear", help="Delete them. They are rebuilt when needed.")] = False) -> None:
    """List or clear the packed weights that are cached to speed up loading. Clearing also forgets measured speeds."""
    from tokenleap.backends.cpu import packed_cache
    from tokenleap.engine.scheduling.profile import delete_profiles

    entries = packed_cache.entries()
    print_table(
        (path.name, f"{datetime.fromtimestamp(status.st_mtime):%Y-%m-%d %H:%M}", format_bytes(status.st_size))
        for path, status in entries
    )
    if clear:
        for path, _ in entries:
            path.unlink(missing_ok=True)
        delete_profiles()
    total = format_bytes(sum(status.st_size for _, status in entries))
    print(f"{total} {'deleted from' if clear else 'in'} {packed_cache.folder()}")
