"""Times contestants on a suite of prompts, interleaved, and summarises the timings by task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from tokenleap.bench.contestants import Contestant, TimedAnswer
from tokenleap.bench.suite import Case
from tokenleap.engine.sampling import Sampling
from tokenleap.reporting import progress

OVERALL = "all"


@dataclass(frozen=True)
class Timing:
    """One contestant on one prompt. Times and steps are medians over the repeats."""

    task: str
    engine: str
    prompt_tokens: int
    generated: float
    prefill_seconds: float
    decode_seconds: float
    steps: float | None
    identical: bool  # Every repeat gave the first contestant's text.


@dataclass(frozen=True)
class Summary:
    """Speeds are tokens per second: total tokens over total time in a task, and the tasks' geometric mean in `all`."""

    task: str
    engine: str
    prefill_speed: float
    decode_speed: float
    request_speed: float  # This divides the generated tokens by the whole time, prefill included.
    gain: float  # This divides the decode speed by the first contestant's.
    tokens_per_pass: float | None
    identical: int
    requests: int


def race(
    contestants: Sequence[Contestant], suite: Sequence[Case], sampling: Sampling, max_tokens: int, repeat: int
) -> list[Timing]:
    warm_up = Case("", [{"role": "user", "content": "Count from one to twenty in words."}])
    for contestant in contestants:
        contestant.answer(warm_up, sampling, min(max_tokens, 24))

    timings: list[Timing] = []
    with progress(f"timing {len(suite)} prompts", len(suite)) as advance:
        for number, case in enumerate(suite):
            turns = range(number * repeat, (number + 1) * repeat)
            timings += heat(contestants, case, sampling, max_tokens, turns)
            advance(1)
    return timings


def heat(
    contestants: Sequence[Contestant], case: Case, sampling: Sampling, max_tokens: int, turns: range
) -> list[Timing]:
    """Times one prompt once per turn. The order of the contestants rotates with the turn's number."""
    answers: list[list[TimedAnswer]] = [[] for _ in contestants]
    for turn in turns:
        for index in ((turn + offset) % len(contestants) for offset in range(len(contestants))):
            answers[index].append(contestants[index].answer(case, sampling, max_tokens))
    timings = []
    for contestant, own in zip(contestants, answers, strict=True):
        texts, prompt_tokens, generated, prefill, decode, steps = zip(*own, strict=True)
        medians = median(generated), median(prefill), median(decode), None if None in steps else median(steps)
        same = set(texts) == {answers[0][0].text}
        timings.append(Timing(case.task, contestant.name, prompt_tokens[0], *medians, same))
    return timings


def summarise(timings: Sequence[Timing]) -> list[Summary]:
    tasks, engines = (list(dict.fromkeys(getattr(t, key) for t in timings)) for key in ("task", "engine"))

    def summary(label: str, covered: Sequence[str], engine: str) -> Summary:
        def rate(of: str, amount: Callable[[Timing], float], cost: Callable[[Timing], float]) -> float:
            groups = [[t for t in timings if (t.task, t.engine) == (task, of)] for task in covered]
            totals = [(sum(map(amount, group)), sum(map(cost, group))) for group in groups]
            rates = [done / spent for done, spent in totals if done > 0 and spent > 0]
            return geometric_mean(rates) if rates else 0.0

        def decode_speed(of: str) -> float:
            return rate(of, lambda t: t.generated - 1, lambda t: t.decode_seconds)

        own = [t for t in timings if t.task in covered and t.engine == engine]
        return Summary(
            label,
            engine,
            rate(engine, lambda t: t.prompt_tokens, lambda t: t.prefill_seconds),
            decode_speed(engine),
            rate(engine, lambda t: t.generated, lambda t: t.prefill_seconds + t.decode_seconds),
            decode_speed(engine) / (decode_speed(engines[0]) or float("inf")),
            rate(engine, lambda t: t.generated - 1, lambda t: t.steps or 0) or None,
            sum(t.identical for t in own),
            len(own),
        )

    rows = [(task, [task]) for task in tasks] + [(OVERALL, tasks)] * (len(tasks) > 1)
    return [summary(label, covered, engine) for label, covered in rows for engine in engines]
