"""Where tokenleap keeps its files, and how it writes them and reads those that people type."""

import codecs
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file that takes the place of `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def decode_text(data: bytes) -> str:
    """Text as editors save it: UTF-8, UTF-16 or UTF-32, with any line ends. Raises ValueError, naming the line."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2] and len(data) % 2 == 0:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not valid {encoding.upper()}; save the text as UTF-8") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
