"""Packed weights on disk, so that the second start is quick. Nothing here is needed: any fault means packing again.

A file is the packed bytes, then a 64-bit sum of each chunk. Its name ends in a digest of all that decides those bytes.
"""

import hashlib
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.cpu.machine import usable_cores
from tokenleap.checks import check_number
from tokenleap.files import PARTIAL_SUFFIX, cache_folder, replacing
from tokenleap.reporting import log

DEFAULT_LIMIT_GB = 32.0
_CHUNK = 4 << 20
_SUFFIX = ".packed"
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    return cache_folder() / "packed"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def read(key: str, memory: NDArray[np.uint8]) -> bool:
    """Fills `memory` and returns True if there is a sound entry."""
    path = _path(key)
    starts = range(0, memory.size, _CHUNK)

    def read_chunk(start: int) -> int:
        chunk = memory[start : start + _CHUNK]
        with path.open("rb") as file:
            file.seek(start)
            file.readinto(chunk.data)
        return _checksum(chunk)

    try:
        if path.stat().st_size != memory.size + 8 * len(starts):
            return False
        expected = np.fromfile(path, "<u8", offset=memory.size).tolist()
        pool = ThreadPoolExecutor(min(usable_cores(), 8))
        try:
            sound = list(pool.map(read_chunk, starts)) == expected
        finally:
            pool.shutdown(cancel_futures=True)
    except OSError:
        return False
    with suppress(OSError):
        path.touch()
    return bool(sound)


def write(key: str, memory: NDArray[np.uint8]) -> None:
    limit = _limit_bytes()
    if memory.size > limit:
        return
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _evict(limit - memory.size)
        if shutil.disk_usage(path.parent).free < 2 * memory.size:
            raise OSError(0, "the disk is nearly full")
        with replacing(path) as file:
            chunks = [memory[start : start + _CHUNK] for start in range(0, memory.size, _CHUNK)]
            file.writelines(chunk.data for chunk in chunks)
            file.write(np.array([_checksum(chunk) for chunk in chunks], "<u8").tobytes())
    except OSError as error:
        log.warning("cannot keep the packed weights in %s (%s); they will be packed again", path.parent, error.strerror)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Complete and half-written files, most recently used first."""
    found = []
    for path in folder().glob(f"*{_SUFFIX}*"):
        with suppress(OSError):  # another process has just removed it
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def _evict(room: float) -> None:
    for path, status in entries():
        if path.suffix == PARTIAL_SUFFIX:
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        elif (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)


def _limit_bytes() -> float:
    value: str | float = os.environ.get("TOKENLEAP_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        value = float(value)
    return check_number("TOKENLEAP_CACHE_GB", value, 0, 1e6) * 1e9


def _checksum(chunk: NDArray[np.uint8]) -> int:
    return int(chunk.view("<u8").sum())


def _path(key: str) -> Path:
    return folder() / (key + _SUFFIX)
