"""A model, not a measurement, of a pass on many cores.

    python benchmarks/many_cores.py MODEL.gguf [--threads 16 64] [--depth 4096] [--bandwidth 200]

The real pass is cut into tasks as for that many threads, and one thread runs and times each task. A job then takes as
long as its tasks do when each goes to the thread that is free first, plus a barrier. A pass takes what ran outside its
jobs, plus the jobs or the reading of its bytes, whichever is longer. With slow cores, half of them are half as fast.
"""

import argparse
import heapq
import time

from tokenleap import load_model
from tokenleap.models.runner import ModelRunner, SequenceInput

BARRIER_SECONDS = 2e-6


def job_seconds(tasks, speeds):
    free = [(0.0, -speed) for speed in speeds]
    heapq.heapify(free)
    for seconds in tasks:
        at, speed = heapq.heappop(free)
        heapq.heappush(free, (at + seconds / -speed, speed))
    return max(free)[0] + BARRIER_SECONDS


def traced(runner, runtime, cache, rows, scored):
    """The jobs of a pass, and its seconds outside them."""
    runtime._executor.start_trace()
    start = time.perf_counter()
    runner.run([SequenceInput.chain(cache, [i * 7919 % 30000 for i in range(rows)], scored)])
    seconds = time.perf_counter() - start
    jobs = runtime._executor.take_trace()
    cache.keep([])
    return jobs, seconds - sum(map(sum, jobs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--depth", type=int, default=4096, help="tokens in the cache")
    parser.add_argument("--bandwidth", type=float, default=200, help="in GB/s")
    options = parser.parse_args()
    model = load_model(options.model)
    read = model.bytes_per_pass + sum(spec.bytes_read(options.depth) for spec in model.network.cache_specs)
    floor = read / options.bandwidth / 1e9
    print(f"a pass reads {read / 1e9:.2f} GB, which takes {1e3 * floor:.1f} ms")
    print("threads  rows   jobs    tasks  fewest tasks  serial ms  one core ms  modelled ms  with slow cores")
    for threads in options.threads:
        runtime = model.backend.runtime(threads)
        runner = ModelRunner(model.network, runtime)
        cache = runner.new_cache(options.depth + 64)
        cache.extend([0] * options.depth, range(-1, options.depth - 1))  # only its size matters here
        cache.keep(range(options.depth))
        for _ in range(16):  # in which the backend settles how it reads weights
            traced(runner, runtime, cache, 1, 1)
        for rows, scored in ((1, 1), (8, 8), (64, 0)):
            jobs, serial = min(
                (traced(runner, runtime, cache, rows, scored) for _ in range(2)), key=lambda each: each[1]
            )
            times = [
                serial + max(sum(job_seconds(job, speeds) for job in jobs), floor)
                for speeds in ([1] * threads, [1, 0.5] * (threads // 2))
            ]
            long_jobs = [len(job) for job in jobs if sum(job) > 2e-4]
            print(
                f"{threads:7}{rows:6}{len(jobs):7}{sum(map(len, jobs)):9}{min(long_jobs):14}{1e3 * serial:11.1f}"
                f"{1e3 * (serial + sum(map(sum, jobs))):13.0f}{1e3 * times[0]:13.1f}{1e3 * times[1]:17.1f}"
            )


if __name__ == "__main__":
    main()
