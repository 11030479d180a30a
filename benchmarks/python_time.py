"""How much of a drafted step is Python: the step's time, less that of the native passes and of the sampler.

    python benchmarks/python_time.py MODEL [--quant q4_0]

It answers the first prompt of each task with `auto`. Paging in new blocks of the cache counts as Python.
"""

import argparse
import os
import time
from collections import Counter
from unittest import mock

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does

from tokenleap import Engine, Sampling
from tokenleap.backends.cpu import _native
from tokenleap.bench.suite import read_suite


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quant", default="q8_0")
    options = parser.parse_args()
    engine, seconds = Engine.load(options.model, quant=options.quant), Counter()

    def timed(name, function):
        def call(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            seconds[name] += time.perf_counter() - start
            return result

        return call

    totals, steps = Counter(), 0
    with (
        mock.patch.object(_native.Plan, "run", timed("passes", _native.Plan.run)),
        mock.patch.object(_native.Executor, "rank", timed("sampler", _native.Executor.rank)),
    ):
        for case in read_suite(None, 1):
            engine.reset()
            with engine.begin(case.messages, max_tokens=96, sampling=Sampling(temperature=0)) as generation:
                while generation.stats.steps < 2:
                    generation.step()
                seconds.clear()
                timed("step", list)(generation)
                totals, steps = totals + seconds, steps + generation.stats.steps - 2
    step, passes, sampler = (1e3 * totals[name] / steps for name in ("step", "passes", "sampler"))
    print(f"ms a step: {step:.1f}; passes {passes:.1f}, sampler {sampler:.2f}, Python {step - passes - sampler:.2f}")


if __name__ == "__main__":
    main()
