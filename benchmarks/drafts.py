"""Races several settings of the engine against plain decoding, in one run.

    python benchmarks/drafts.py MODEL auto= 'chain=draft:my-draft schedule:chain max_draft:3' [--prompts FILE] ...

Each contestant is a name, `=`, and engine options as `key:value`. `draft` may be repeated.
"""

import argparse
import json
import os
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does

from tokenleap import Engine, Sampling, TokenleapError, load_model
from tokenleap.bench.contestants import Local, TimedAnswer
from tokenleap.bench.race import race, summarise
from tokenleap.bench.suite import Case, read_suite
from tokenleap.checks import check_int
from tokenleap.cli.terminal import print_table


class Watched(Local):
    """Also adds up the time that its drafters took, after its first answer, which is the warm-up."""

    drafting, steps, warm = 0.0, 0, False

    def answer(self, case: Case, sampling: Sampling, max_tokens: int) -> TimedAnswer:
        answer, stats = super().answer(case, sampling, max_tokens), self._engine._generation.stats
        self.drafting += self.warm * sum(own.seconds for own in stats.by_drafter.values())
        self.steps, self.warm = self.steps + self.warm * stats.steps, True
        return answer


def options_of(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, _, value in (word.partition(":") for word in shlex.split(text)):
        with suppress(ValueError):
            value = json.loads(value)
        options[key] = [*options.get(key, []), value] if key == "draft" else value
    return options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("contestants", nargs="+")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--limit", type=int, help="prompts of each task")
    parser.add_argument("--quant", default="q8_0")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeat", type=int, default=1, help="times to answer each prompt; the median counts")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--remember", action="store_true", help="do not reset the engines between prompts")
    parser.add_argument("--think", action=argparse.BooleanOptionalAction, help="by default as the template has it")
    parser.add_argument("--model-sampling", action="store_true", help="use the model's published settings, seeded")
    args = parser.parse_args()
    check_int("repeat", args.repeat, 1)
    target = load_model(args.model, quant=args.quant)
    entries = [entry.partition("=") for entry in ["plain=draft:none", *args.contestants]]
    contestants = [Watched(name, Engine(target, **options_of(text)), think=args.think) for name, _, text in entries]
    for each in contestants if args.remember else ():
        each._engine.reset = lambda: None
    suite, sampling = read_suite(args.prompts, args.limit), Sampling(temperature=args.temperature, seed=0)
    if args.model_sampling:
        sampling = replace(contestants[0]._engine.sampling, seed=0)
    summaries = summarise(race(contestants, suite, sampling, args.max_tokens, args.repeat))

    tasks = [summary.task for summary in summaries if summary.engine == "plain"]
    table = [("", *tasks, "decode", "request", "tokens per pass", "drafting ms", "same")]
    for each in contestants:
        *_, last = own = [summary for summary in summaries if summary.engine == each.name]
        figures = (
            last.decode_speed,
            last.request_speed,
            last.tokens_per_pass or 1,
            1e3 * each.drafting / (each.steps or 1),
        )
        gains = [f"{summary.gain:.2f}x" for summary in own]
        table.append(
            (
                each.name,
                *gains,
                *(f"{x:.3f}" if x < 1 else f"{x:.2f}" for x in figures),
                f"{last.identical}/{last.requests}",
            )
        )
    print_table(table)


if __name__ == "__main__":
    try:
        main()
    except TokenleapError as error:
        raise SystemExit(error) from None
