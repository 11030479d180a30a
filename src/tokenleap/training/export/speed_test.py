"""Times a new draft in the engine, against plain decoding and against the draft that `auto` would otherwise use."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenleap.bench.contestants import Local
from tokenleap.bench.race import Timing, heat, summarise
from tokenleap.bench.suite import Case
from tokenleap.drafters.loading import known_draft, load_draft
from tokenleap.drafters.trained import TRAINED_QUANT
from tokenleap.engine.engine import Engine
from tokenleap.engine.sampling import Sampling
from tokenleap.models.loading import Model

_ANSWER_TOKENS = 64


class SpeedTest(NamedTuple):
    num_prompts: int
    plain_speed: float  # tokens per second
    gain: float  # speed relative to plain decoding
    beats_known: bool  # faster than the draft that `auto` would otherwise use, if there is one


def run_speed_test(
    target: Model, draft: Path, prompts: Sequence[list[int]], seconds: float, context: int, threads: int | None
) -> SpeedTest:
    """Runs at least one prompt, and stops when the next would probably end after `seconds`."""
    deadline = time.monotonic() + seconds
    drafts = {
        "plain": "none",
        "new": load_draft(draft, quant=TRAINED_QUANT, device=target.backend.device),
        "known": known_draft(target),
    }
    contestants = [
        Local(name, Engine(target, own, context=context, threads=threads)) for name, own in drafts.items() if own
    ]
    timings: list[Timing] = []
    for count, prompt in enumerate(prompts, 1):
        started = time.monotonic()
        timings += heat(contestants, Case("", prompt), Sampling(temperature=0), _ANSWER_TOKENS, range(count, count + 1))
        if count == len(prompts) or 2 * time.monotonic() - started > deadline:
            break
    plain, new, *known = summarise(timings)
    return SpeedTest(count, plain.decode_speed, new.gain, all(new.gain > other.gain for other in known))
