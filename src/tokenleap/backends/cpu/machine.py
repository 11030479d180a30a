"""What this computer offers: cores, instruction sets and memory."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from tokenleap.backends.cpu import _native
from tokenleap.checks import check_choice
from tokenleap.errors import OptionError

HUGE_PAGE = 2 << 20


def new_executor(threads: int | None = None) -> tuple[_native.Executor, str]:
    """A thread pool with the best kernels for this processor, and a description of it."""
    usable = _native.instruction_sets()
    name = check_choice("TOKENLEAP_ISA", os.environ.get("TOKENLEAP_ISA") or usable[0], usable)
    threads = threads or usable_cores()
    try:
        return _native.Executor(name, threads), f"{name}, {threads} thread{'s' * (threads > 1)}"
    except RuntimeError as error:
        raise OptionError(f"cannot start {threads} threads ({error}); ask for fewer") from None


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, within its container's CPU quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        cores = min(cores, len(allowed))
        with suppress(OSError):
            topology = root / "sys/devices/system/cpu"
            cores = len({(topology / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in allowed})
    return max(min([cores, *_quotas(root)]), 1)


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quotas, in cores, of this process's cgroup (v1 or v2) and its ancestors."""
    mount, groups = root / "sys/fs/cgroup", {Path("/")}
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {Path(own), *Path(own).parents}
    for group in groups:
        for files in ([f".{group}/cpu.max"], [f"cpu{group}/cpu.cfs_quota_us", f"cpu{group}/cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or the quota is "max"
                quota, period = map(int, " ".join((mount / name).read_text() for name in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def allocate(num_bytes: int, *, gradual: bool = False) -> NDArray[np.uint8]:
    """Zeroed memory that costs nothing until touched, on huge pages where the system has them.

    `gradual` memory starts with small pages. Zeroing a huge page per layer would add up to 0.1 s to a cache's first
    pass, and the scheduler would mistake that for the cost of a pass.
    """
    huge = num_bytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        pages = mmap.mmap(-1, max(num_bytes, 1) + huge * HUGE_PAGE, access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError(f"cannot reserve {num_bytes:,} bytes") from None
    memory = np.frombuffer(pages, np.uint8)
    if huge:
        start = -memory.ctypes.data % HUGE_PAGE
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start + gradual * HUGE_PAGE)
            if gradual:
                pages.madvise(mmap.MADV_NOHUGEPAGE, start, HUGE_PAGE)
        memory = memory[start:]
    return memory[:num_bytes]
