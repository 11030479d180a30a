"""Times plain decoding and prefill, for tokenleap and for each peer's llama-bench in turn, on the same GGUF files.

    python benchmarks/cells.py MODEL.gguf... --peer 'llama.cpp=llama-bench' --peer 'ik=ik/llama-bench -rtr 1'

Speeds are tokens per second, the medians of the rounds. Both sides start from an empty cache, and read random tokens.
"""

import argparse
import json
import shlex
import subprocess
import time
from collections import defaultdict
from statistics import median

import numpy as np

from tokenleap import Engine, Sampling, load_model
from tokenleap.backends.cpu.machine import usable_cores


def ours(engine, vocabulary, prompt, decoded):
    """Through the engine, so with its Python and its sampler, which llama-bench leaves out."""
    speeds, tokens = {}, np.random.default_rng(0).integers(300, vocabulary, prompt).tolist()
    engine.reset()
    engine.generate(tokens[:64], max_tokens=2)
    engine.reset()
    start = time.perf_counter()
    engine.generate(tokens, max_tokens=1)
    speeds["prefill"] = prompt / (time.perf_counter() - start)
    if decoded:
        stats = engine.generate(tokens[1:2], max_tokens=decoded + 1, sampling=Sampling(seed=0)).stats
        speeds["decoding"] = stats.steps / stats.decode_seconds
    return speeds


def theirs(command, path, threads, prompt, decoded):
    flags = ["-m", path, "-t", threads, "-p", prompt, "-n", decoded, "-r", 1, "-o", "json"]
    done = subprocess.run([*shlex.split(command), *map(str, flags)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed: {done.stderr.strip()[-300:]}")
    runs = json.loads(done.stdout[done.stdout.index("[") :])
    return {"decoding" if run["n_gen"] else "prefill": run["avg_ts"] for run in runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--decoded", type=int, default=32, help="0 times prefill alone")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    for path in options.models:
        model, speeds = load_model(path), defaultdict(lambda: defaultdict(list))
        engine = Engine(model, "none", threads=options.threads)
        for _ in range(options.rounds):
            results = {"tokenleap": ours(engine, model.network.vocab_size, options.prompt, options.decoded)}
            for name, _, command in (peer.partition("=") for peer in options.peer):
                results[name] = theirs(command, path, options.threads, options.prompt, options.decoded)
            for name, cells in results.items():
                for cell, speed in cells.items():
                    speeds[cell][name].append(speed)
        for cell, by_name in speeds.items():
            own = median(by_name.pop("tokenleap"))
            others = [f"{name} {median(each):.1f} ({own / median(each):.2f}x)" for name, each in by_name.items()]
            print(f"{model.name}, {cell}: " + ", ".join([f"tokenleap {own:.1f}", *others]), flush=True)


if __name__ == "__main__":
    main()
