"""Times a pass by its rows, and a prefill of 512 tokens, for tokenleap and llama.cpp in turn on the same GGUF files.

llama-bench computes logits for a pass's last row only, and we compute them for all, which if anything favours it.
"""

import argparse
import json
import shlex
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from tokenleap import TokenleapError, load_model
from tokenleap.backends.cpu.machine import usable_cores
from tokenleap.bench.rows import time_rows
from tokenleap.models.loading import Model, default_prefill_chunk
from tokenleap.models.runner import ModelRunner, SequenceInput

ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
PROMPT = 512
ENGINES = ("tokenleap", "llama.cpp")

# Milliseconds by engine and tokens, and under ("limit", 1) the time that reading the weights takes.
Times = dict[tuple[str, int], float]


def our_prefill(model: Model, threads: int) -> float:
    runner, chunk = ModelRunner(model.network, model.backend.runtime(threads)), default_prefill_chunk(model)
    cache = runner.new_cache(PROMPT)
    runner.run([SequenceInput.chain(cache, [0] * chunk, 1)])  # records the plan
    cache.keep([])
    start = time.perf_counter()
    for first in range(0, PROMPT, chunk):
        tokens = [i * 7919 % model.network.vocab_size for i in range(first, min(first + chunk, PROMPT))]
        runner.run([SequenceInput.chain(cache, tokens, int(first + chunk >= PROMPT))])
        cache.keep(range(len(tokens)))
    return time.perf_counter() - start


def their_passes(command: list[str]) -> dict[int, float]:
    """The short passes run first and three times each, so they are also the warm-up."""
    counts = ",".join(map(str, [*ROWS * 3, PROMPT]))
    flags = ["-p", counts, "-n", "0", "-r", "1", "--no-warmup", "-o", "json"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr.strip()[-300:]}")
    seconds = defaultdict(list)
    for test in json.loads(done.stdout):
        seconds[test["n_prompt"]].append(test["avg_ns"] / 1e9)
    return {count: median(values) for count, values in seconds.items()}


def measure(path: Path, options: argparse.Namespace) -> Times:
    model, threads = load_model(path), options.threads
    peer = [options.llama_bench, "-m", str(path), "-t", str(threads), *shlex.split(options.peer_flags)]
    seconds = defaultdict(list)
    for _ in range(options.rounds):
        for count, value in their_passes(peer).items():
            seconds["llama.cpp", count].append(value)
        seconds["tokenleap", PROMPT].append(our_prefill(model, threads))
        report = time_rows(model, threads, 0, "none")
        seconds["limit", 1].append(report["read_seconds"])
        for entry in report["passes"]:
            seconds["tokenleap", entry["rows"]].append(entry["seconds"])
    times = {key: 1e3 * median(values) for key, values in seconds.items()}
    gigabytes = model.bytes_per_pass / 1e9
    print(f"\n{path.name} on {report['machine']}: {gigabytes:.2f} GB at {1e3 * gigabytes / times['limit', 1]:.1f} GB/s")
    return times


def print_times(times: Times) -> None:
    print(f"{'ms for rows':12}" + "".join(f"{count:8}" for count in (*ROWS, PROMPT)))
    for engine in ENGINES:
        print(f"{engine:12}" + "".join(f"{times[engine, count]:8.1f}" for count in (*ROWS, PROMPT)))
    for engine in ENGINES:
        one = times[engine, 1]
        print(
            f"{engine}: one row at {times['limit', 1] / one:.0%} of the bandwidth, four rows"
            f" {times[engine, 4] / one:.2f}x one, prefill {1e3 * PROMPT / times[engine, PROMPT]:.0f} tokens per second"
        )
    print(f"prefill over llama.cpp's: {times['llama.cpp', PROMPT] / times['tokenleap', PROMPT]:.2f}x", flush=True)


def plot(results: dict[str, Times], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(0.8 + 2.8 * len(results), 3), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (name, times) in zip(panels, results.items(), strict=True):
        for engine in ENGINES:
            panel.plot(ROWS, [times[engine, rows] for rows in ROWS], marker=".", label=engine)
        panel.axhline(times["limit", 1], color="grey", linestyle="--", label="reading the weights")
        panel.set(title=name, xlabel="rows in a pass", xticks=[1, 4, 8, 12, 16])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="ms", ylim=(0, None))
    panels[0].legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="llama.cpp's llama-bench program")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N", help="figures are medians")
    parser.add_argument("--peer-flags", default="", help="for llama-bench, as in --peer-flags='-fa off'")
    parser.add_argument("--plot", type=Path, help="an SVG file to write; needs matplotlib")
    options = parser.parse_args()
    results = {}
    try:
        for path in options.models:
            results[path.stem] = measure(path, options)
            print_times(results[path.stem])
        if options.plot:
            plot(results, options.plot)
    except (TokenleapError, OSError) as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    main()
