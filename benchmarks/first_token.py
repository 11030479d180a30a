"""Times `tokenleap run` from its launch to its first text. The first launch, which may pack weights, is not counted.

python benchmarks/first_token.py MODEL [flags for tokenleap run]
"""

import os
import subprocess
import sys
import time
from statistics import median

PROMPT = "Why is the sky blue?"
LAUNCHES = 7
PAUSE = 5  # seconds; memory that a process has only just freed is quicker to get, above all in a virtual machine


def launch(arguments: list[str]) -> tuple[float, float]:
    """The seconds until the first text, and the peak memory in bytes."""
    command = [sys.executable, "-m", "tokenleap", "run", *arguments, "--max-tokens", "32", "--temperature", "0", PROMPT]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        notes = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(notes)
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if len(sys.argv) < 2:
    sys.exit(__doc__)
launch(sys.argv[1:])
results = []
for _ in range(LAUNCHES):
    time.sleep(PAUSE)
    results.append(launch(sys.argv[1:]))
times, peaks = zip(*results, strict=True)
print(f"first text after {median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
print(f"peak memory {max(peaks) / 1e9:.2f} GB")
