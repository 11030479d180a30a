"""The files of stored prefixes: their format, their privacy and their size cap. No failure here costs more than time.

A file is named `LABEL.PARENT.KEY.KIND`. KEY is a digest of PARENT and of the file's tokens, and PARENT is the key of
the block before. It holds a checksum, the number of tokens and the tokens, each in 64 bits, and then the cache's bytes.
The checksum covers KEY, so a file is valid only in its own place in a text, and for its own model.
"""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from tokenleap import cache_files
from tokenleap.backends.blocks import BLOCK_SLOTS, Bytes
from tokenleap.files import cache_folder, replacing
from tokenleap.prefix_cache.tree import Tokens
from tokenleap.reporting import log

DEFAULT_LIMIT_GB = 8.0
_LEFT_FREE = 256 << 20  # of the disk, for other programs
_WORD = np.dtype("<u8")


class Name(NamedTuple):
    label: str  # the model's, for people
    parent: str
    key: str
    kind: str  # "block" or "snapshot"


def key_after(parent: str, tokens: Tokens) -> str:
    return hashlib.sha256(parent.encode() + np.array(tokens, _WORD).tobytes()).hexdigest()[:32]


def folder() -> Path:
    return cache_folder() / "prefixes"


def entries() -> list[cache_files.Entry]:
    """Complete and half-written files, most recently used first."""
    paths = (path for kind in ("block", "snapshot") for path in folder().glob(f"*.*.*.{kind}*"))
    return [entry for entry in cache_files.by_last_use(paths) if stat.S_ISREG(entry[1].st_mode)]


class PrefixFolder:
    """Any number of processes may use it at once."""

    def __init__(self) -> None:
        self.limit = cache_files.size_cap("TOKENLEAP_PREFIX_CACHE_GB", DEFAULT_LIMIT_GB)
        self._path = folder()
        self._tokens: dict[Name, Tokens] = {}  # of the files whose header has been read
        self._warned = False

    def names(self) -> list[Name]:
        try:
            self._make_private()
            names = [Name(*fields) for file in self._path.iterdir() if len(fields := file.name.split(".")) == 4]
        except OSError as error:
            self._warn(error)
            return []
        self._tokens = {name: self._tokens[name] for name in names if name in self._tokens}
        return names

    def tokens(self, name: Name) -> Tokens:
        """Empty if the file is damaged or gone."""
        if name not in self._tokens:
            try:
                head = np.fromfile(self._file(name), _WORD, 2 + BLOCK_SLOTS).tolist()
            except OSError:
                return ()
            tokens = tuple(head[2 : 2 + head[1]]) if len(head) > 2 else ()
            if key_after(name.parent, tokens) != name.key:
                self.delete(name)
                return ()
            self._tokens[name] = tokens
        return self._tokens[name]

    @contextmanager
    def reading(self, name: Name) -> Iterator[BufferedIOBase]:
        """The file, checked and at the cache's bytes. Raises OSError if it is damaged or gone."""
        with self._file(name).open("rb") as file:
            expected, count = file.read(8), file.peek(8)[:8]
            if expected != _checksum(name, iter(partial(file.read, 1 << 18), b"")):
                raise OSError(0, "it is damaged")
            file.seek(8 * (2 + int.from_bytes(count, "little")))
            yield file

    def write(self, name: Name, tokens: Tokens, parts: Sequence[Bytes]) -> bool:
        """Returns whether it was stored."""
        head = np.array([len(tokens), *tokens], _WORD).view(np.uint8)
        size = 8 + head.size + sum(part.size for part in parts)
        if size > self.limit:
            return False
        try:
            self._make_private()
            cache_files.evict(entries(), self.limit - size)
            if shutil.disk_usage(self._path).free < size + _LEFT_FREE:
                raise OSError(0, "the disk is nearly full")
            with replacing(self._file(name), mode=0o600) as file:
                pieces = [part.data for part in (head, *parts)]
                file.writelines([_checksum(name, pieces), *pieces])
        except OSError as error:
            self._warn(error)
            return False
        self.mark_used(name)
        return True

    def holds(self, name: Name) -> bool:
        return os.access(self._file(name), os.F_OK)

    def mark_used(self, name: Name) -> None:
        cache_files.mark_used(self._file(name))

    def delete(self, name: Name) -> None:
        self._tokens.pop(name, None)
        with suppress(OSError):
            self._file(name).unlink()

    def _file(self, name: Name) -> Path:
        return self._path / ".".join(name)

    def _make_private(self) -> None:
        """The files hold prompts, and what is read from them is trusted."""
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        if os.name == "posix":
            status = self._path.stat()
            if status.st_uid != os.getuid():
                raise OSError(0, "it belongs to another user")
            if stat.S_IMODE(status.st_mode) & 0o077:
                self._path.chmod(0o700)

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            log.warning("cannot keep prefixes in %s (%s); they will be read again", self._path, error.strerror)


def _checksum(name: Name, pieces: Iterable[bytes | memoryview]) -> bytes:
    total = xxh3_64(f"{name.key}.{name.kind}".encode())
    for piece in pieces:
        total.update(piece)
    return total.digest()
