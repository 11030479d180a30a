"""The cache and data folders, atomic file writes, and the decoding of users' text files."""

import io
import json
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

PARTIAL_SUFFIX = ".partial"


def cache_folder() -> Path:
    """Holds only what can be rebuilt."""
    home = os.environ.get("TOKENLEAP_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("tokenleap")


def data_folder() -> Path:
    """Holds what cannot be rebuilt."""
    home = os.environ.get("TOKENLEAP_HOME")
    return Path(home).expanduser() if home else platformdirs.user_data_path("tokenleap")


def make_private(folder: Path) -> None:
    """Closes a folder to other users, if it exists and is ours to change.

    One that is shared on purpose, such as /tmp as `TOKENLEAP_HOME`, is left as it is.
    """
    with suppress(OSError):
        if not folder.stat().st_mode & (stat.S_ISVTX | stat.S_IWOTH):
            folder.chmod(0o700)


@contextmanager
def replacing(path: Path, *, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Opens a temporary file, and renames it to `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def decode_text(data: bytes) -> str:
    """Reads any Unicode encoding and any line ends. Bad bytes raise a ValueError that names the line."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not valid {error.encoding.upper()}; save the text as UTF-8") from None
