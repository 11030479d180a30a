"""Runs a block draft's backbone in a draft daemon. docs/daemon.md has the protocol."""

import os
import selectors
import struct
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

import numpy as np

from tokenleap.backends.blocks import BlockTable
from tokenleap.backends.interface import Array
from tokenleap.drafters.protocol import DrafterContext
from tokenleap.errors import DraftError, OptionError
from tokenleap.models.drafts.block.context import BackboneOutput
from tokenleap.models.drafts.block.network import BlockCheckpoint

# The daemon exits as soon as the process that this variable names is no longer its parent.
PARENT_VARIABLE = "TOKENLEAP_DAEMON_PARENT"
START_SECONDS = 600.0
REPLY_SECONDS = 10.0
_SECONDS_PER_ROW = 0.05  # The timeout grows by this for each row of context that the daemon has yet to process.


class Daemon:
    """A child process, and the pipes to it. Any failure ends it and raises DraftError, as does every later call."""

    def __init__(self, arguments: Sequence[str]) -> None:
        if os.name != "posix":
            raise OptionError("draft_device needs a POSIX system; leave it out")
        self._failure: str | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        (payload_end, payloads), (replies, reply_end) = os.pipe(), os.pipe()
        command = [
            sys.executable,
            "-m",
            "tokenleap",
            "draft-daemon",
            f"--stream-fd={reply_end}",
            f"--payload-fd={payload_end}",
        ]
        try:
            self.process = subprocess.Popen(
                [*command, *arguments],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(payload_end, reply_end),
                env=os.environ | {PARENT_VARIABLE: str(os.getpid())},
                start_new_session=True,  # Ctrl-C should reach only the parent.
            )
        finally:
            os.close(payload_end)
            os.close(reply_end)
        assert self.process.stdin
        self._commands, self._payloads, self._replies = self.process.stdin.fileno(), payloads, replies
        for descriptor in (self._commands, payloads, replies):
            os.set_blocking(descriptor, False)
        self._stop = weakref.finalize(self, _stop, self.process, self._log, (payloads, replies))
        self.ask("", b"", 0, START_SECONDS)

    def ask(self, line: str, payload: bytes, reply_bytes: int, seconds: float) -> bytes:
        """Sends a command and its payload, and returns the reply's body. `seconds` is the timeout for all of it."""
        if self._failure:
            raise DraftError(self._failure)
        deadline = time.monotonic() + seconds
        try:
            self._write(self._commands, line.encode(), deadline)
            self._write(self._payloads, payload, deadline)
            if struct.unpack("i", self._read(4, deadline))[0]:
                raise EOFError
            return self._read(reply_bytes, deadline)
        except TimeoutError:
            self._fail(f"the draft daemon gave no answer for {seconds:.0f} s")
        except (OSError, EOFError):
            self._fail(f"the draft daemon failed{self._last_log_line()}")
        except BaseException:
            self._fail("the draft daemon was interrupted in the middle of a command")
            raise
        raise DraftError(self._failure)

    def _fail(self, why: str) -> None:
        self._failure = why
        self._stop()

    def _last_log_line(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f" ({lines[-1].removeprefix('error: ')})" if lines else ""

    def _write(self, descriptor: int, data: bytes, deadline: float) -> None:
        rest = memoryview(data)
        while rest:
            _wait(descriptor, selectors.EVENT_WRITE, deadline)
            rest = rest[os.write(descriptor, rest) :]

    def _read(self, count: int, deadline: float) -> bytes:
        data = bytearray()
        while len(data) < count:
            _wait(self._replies, selectors.EVENT_READ, deadline)
            if not (piece := os.read(self._replies, count - len(data))):
                raise EOFError
            data += piece
        return bytes(data)


def _wait(descriptor: int, event: int, deadline: float) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, event)
        if not selector.select(max(deadline - time.monotonic(), 0)):
            raise TimeoutError


def _stop(process: "subprocess.Popen[bytes]", log: IO[bytes], descriptors: Sequence[int]) -> None:
    with process, log:
        process.kill()  # The daemon holds nothing that needs saving.
    for descriptor in descriptors:
        os.close(descriptor)


class RemoteBackbone:
    """The daemon has one ring, so one sequence at a time gets proposals: the first of those that are running.

    A context is a table of features, which stays in this process. The daemon is sent what it lacks of them.
    """

    def __init__(self, checkpoint: BlockCheckpoint, quant: str, device: str, ctx: DrafterContext) -> None:
        confidence = checkpoint.heads_outline.confidence
        if confidence and confidence.before_norm:
            raise DraftError(
                f"{checkpoint.name} has a confidence head that reads the state before the final norm, "
                "which the draft daemon does not return; leave out draft_device"
            )
        self._outline, self._num_captured, self._runtime = checkpoint.outline, checkpoint.num_captured, ctx.runtime
        self._pool = ctx.rows_pool(self._outline.feature_width)
        self._served: BlockTable | None = None
        self._num_sent = 0  # The daemon has been sent the served context up to this position.
        capacity = 2 * self._outline.max_context
        path = str(checkpoint.standard.path.absolute())
        self.daemon = Daemon([f"--ring-cap={capacity}", f"--device={device}", f"--quant={quant}", path])

    def new_context(self) -> BlockTable:
        return BlockTable(self._pool)

    def tables(self, context: BlockTable) -> list[BlockTable]:
        return [context]

    def begin(self, context: BlockTable, length: int) -> None:
        pass

    def release(self, context: BlockTable) -> None:
        if self._served is context:
            self._served, self._num_sent = None, 0

    def serves(self, context: BlockTable) -> bool:
        """Gives the daemon's ring to this context, unless another has it."""
        self._served = self._served or context
        return self._served is context

    def add(self, context: BlockTable, features: Array) -> None:
        context.append_rows(features)

    def run(self, contexts: Sequence[BlockTable], embeddings: Array) -> BackboneOutput:
        (context,), rows = contexts, self._runtime.to_numpy(embeddings)
        seen = min(context.length, self._outline.max_context)
        position = max(self._num_sent, context.length - seen)
        seconds = REPLY_SECONDS + _SECONDS_PER_ROW * (context.length - position)
        for features in context.row_views(position, context.length) if position < context.length else ():
            for index, part in enumerate(np.hsplit(self._runtime.to_numpy(features), self._num_captured)):
                line = f"feature_slice_pipe {index} {position} {len(part)} {part.nbytes}\n"
                self.daemon.ask(line, part.tobytes(), 0, REPLY_SECONDS)
            position += len(features)
        self._num_sent = position
        reply = self.daemon.ask(
            f"propose_pipe {context.length} {seen} {rows.nbytes}\n", rows.tobytes(), rows.nbytes, seconds
        )
        normed = np.frombuffer(reply, np.float32).reshape(rows.shape).copy()
        return BackboneOutput(normed, normed)
