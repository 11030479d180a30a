"""Reads commands, and answers each with a status and perhaps a payload."""

import mmap
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tokenleap.backends.interface import Floats
from tokenleap.daemon.features import FeatureRing
from tokenleap.reporting import log

MAX_LINE_BYTES = 1 << 16
MAX_PAYLOAD_BYTES = 1 << 28  # A payload on the pipe may exceed this only to hold one slice of the whole ring.
SHARED_HEADER = struct.Struct("QQ")  # The header holds a sequence number and the payload's length.

# How many integer arguments each command has, not counting its transport's.
_NUM_ARGUMENTS = {"feature_slice": 3, "propose": 2, "set_feature_range": 2, "get_feature_range": 2}
_NUMBER = re.compile(rb"\s*([+-]?[0-9]{1,20})(?!\S)")

# A fetch returns the payload as [rows, width], or refuses it. It may leave out rows that the ring would overwrite.
_Fetch = Callable[[int, int], Floats]


class Refused(Exception):
    """The command gets status -1, and the daemon continues."""


class PipeOutOfSync(Exception):
    """The command gets status -1 and the daemon exits, since the next payload's start is unknown."""


def send_status(replies: BinaryIO, status: int, payload: Floats | None = None) -> None:
    replies.write(struct.pack("i", status) + (b"" if payload is None else payload.tobytes()))
    replies.flush()


class Session:
    def __init__(self, ring: FeatureRing, replies: BinaryIO, pipe: BinaryIO | None, shared: mmap.mmap | None) -> None:
        self._ring, self._replies, self._pipe, self._shared = ring, replies, pipe, shared

    def serve(self, commands: BinaryIO) -> int:
        """Answers commands until `quit` or the end of input, and returns the exit code."""
        while line := commands.readline(MAX_LINE_BYTES):
            if len(line) == MAX_LINE_BYTES and not line.endswith(b"\n"):
                while (rest := commands.readline(MAX_LINE_BYTES)) and not rest.endswith(b"\n"):
                    pass
                line = b"(a line that is too long)"
            if line.split()[:1] in ([b"quit"], [b"exit"]):
                break
            try:
                status, payload, fatal = 0, self._answer(line.rstrip(b"\r\n")), False
            except (Refused, PipeOutOfSync) as error:
                log.warning("refused %r: %s", line[:80].decode(errors="replace").strip(), error)
                status, payload, fatal = -1, None, isinstance(error, PipeOutOfSync)
            try:
                send_status(self._replies, status, payload)
            except OSError:  # The client has gone.
                break
            if fatal:
                return 1
        return 0

    def _answer(self, line: bytes) -> Floats | None:
        word, rest = [*line.split(None, 1), b"", b""][:2]
        name, _, transport = word.decode(errors="replace").rpartition("_")
        if transport not in ("pipe", "shared") or name not in ("feature_slice", "propose"):
            name, transport = word.decode(errors="replace"), "file"
        if name not in _NUM_ARGUMENTS:
            raise Refused("no such command")
        count = _NUM_ARGUMENTS[name]
        if transport == "pipe":  # The payload is read before any validation, so that a refusal leaves the pipe in sync.
            fetch = self._from_bytes(self._drain(_numbers(b" ".join(rest.split()[count:]), 1)[0][0]))
        numbers, rest = _numbers(rest, count)
        if transport == "shared":
            fetch = self._from_bytes(self._read_shared(*_numbers(rest, 2)[0]))
        elif transport == "file":
            fetch = self._from_file(Path(rest.lstrip(b" \t").decode(errors="surrogateescape")))
        reply: Floats | None = getattr(self, f"_{name}")(fetch, *numbers)
        return reply

    def _feature_slice(self, fetch: _Fetch, index: int, start: int, count: int) -> None:
        ring = self._ring
        if not (0 <= index < ring.num_captured and start >= 0 and count > 0):
            raise Refused(f"it needs 0 <= capture_idx < {ring.num_captured}, start_pos >= 0 and n_tokens > 0")
        rows = fetch(count, ring.width)[-ring.capacity :]
        ring.write(start + count - len(rows), rows, index * ring.width)

    def _propose(self, fetch: _Fetch, committed: int, context_length: int) -> Floats:
        if not 0 < context_length <= min(committed, self._ring.capacity):
            raise Refused(f"it needs 0 < ctx_len <= committed, and ctx_len <= {self._ring.capacity}")
        return self._ring.propose(committed, context_length, fetch(*self._ring.block_shape).copy())

    def _set_feature_range(self, fetch: _Fetch, start: int, count: int) -> None:
        self._check_range(start, count)
        self._ring.write(start, fetch(count, self._ring.num_captured * self._ring.width))

    def _get_feature_range(self, fetch: _Fetch, start: int, count: int) -> Floats:
        self._check_range(start, count)
        return self._ring.read(start, count)

    def _check_range(self, start: int, count: int) -> None:
        if start < 0 or not 0 < count <= self._ring.capacity:
            raise Refused(f"it needs start_pos >= 0 and 0 < n_tokens <= {self._ring.capacity}")

    def _drain(self, size: int) -> bytes:
        if self._pipe is None or size < 0:
            raise Refused("it needs --payload-fd, and a size that is not negative")
        if size > (limit := max(MAX_PAYLOAD_BYTES, 4 * self._ring.capacity * self._ring.width)):
            raise PipeOutOfSync(f"a payload may have at most {limit:,} bytes")
        if len(data := self._pipe.read(size)) < size:
            raise PipeOutOfSync("the payload pipe was closed early")
        return data

    def _read_shared(self, size: int, sequence: int) -> bytes:
        start = SHARED_HEADER.size
        if self._shared is None or not 0 <= size <= len(self._shared) - start:
            raise Refused("it needs --shared-payload-fd, with room for the payload")
        if sequence == 0 or SHARED_HEADER.unpack_from(self._shared) != (sequence, size):
            raise Refused("the shared memory's header does not match the command")
        return self._shared[start : start + size]

    def _from_bytes(self, data: bytes) -> _Fetch:
        def fetch(rows: int, width: int) -> Floats:
            if len(data) != 4 * rows * width:
                raise Refused(f"the payload should have {4 * rows * width} bytes")
            return np.frombuffer(data, np.float32).reshape(rows, width)

        return fetch

    def _from_file(self, path: Path) -> _Fetch:
        def fetch(rows: int, width: int) -> Floats:
            # The ring would overwrite earlier rows.
            kept = min(rows, max(self._ring.capacity, self._ring.block_shape[0]))
            try:
                if not path.is_file() or path.stat().st_size < 4 * rows * width:
                    raise Refused(f"it needs a file of {4 * rows * width} bytes")
                return np.fromfile(path, np.float32, kept * width, offset=4 * (rows - kept) * width).reshape(
                    kept, width
                )
            except (OSError, ValueError) as error:
                raise Refused(f"cannot read the file: {error}") from None

        return fetch


def _numbers(text: bytes, count: int) -> tuple[list[int], bytes]:
    """The first `count` numbers, and the rest of the text."""
    numbers = []
    for _ in range(count):
        if not (match := _NUMBER.match(text)):
            raise Refused("a number is missing or malformed")
        numbers.append(int(match[1]))
        text = text[match.end() :]
    return numbers, text
