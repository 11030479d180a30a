"""The real decode loop and scheduler on a simulated machine, with a target that repeats a recorded answer."""

import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from tokenleap import Sampling
from tokenleap.backends import backend_for
from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.drafters.protocol import Drafter, DrafterContext
from tokenleap.engine.batch import Batch
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.request import Request
from tokenleap.engine.running import RunningRequest
from tokenleap.engine.tree import DraftPolicy
from tokenleap.models.loading import Model
from tokenleap.models.runner import PassOutput, SequenceInput

TRACES = Path(__file__).with_name("traces.jsonl")
TARGET_BYTES = 1_900_000_000  # of SmolLM3-3B at Q4_K_M
GREEDY = Sampling(temperature=0)


class PassCost(NamedTuple):
    """Milliseconds = fixed + (read^3 + (row * rows)^3)^(1/3): reading the weights hides the first rows' arithmetic."""

    fixed: float
    read: float
    row: float

    def __call__(self, rows: int) -> float:
        return self.fixed + (self.read**3 + (self.row * rows) ** 3) ** (1 / 3)


# The costs are for SmolLM3-3B at Q4_K_M and SmolLM2-135M at Q5_0. Those of two cores were measured on AMD Zen 4.
# The others are assumed, from a bandwidth of 80 GB/s for 16 cores and 800 GB/s for the GPU.
MACHINES = {
    "2 cores": (PassCost(1, 50, 12), PassCost(1.3, 3.4, 0.57)),
    "16 cores": (PassCost(1.5, 24, 1.6), PassCost(1.2, 1.1, 0.06)),
    "GPU": (PassCost(2, 2.4, 0.04), PassCost(1.4, 0.15, 0.002)),
}


class Clock:
    """Each pass takes its cost, times a noise of 5 % and a load that drifts by as much over some twenty passes."""

    def __init__(self) -> None:
        self.seconds, self._load, self._random = 0.0, 0.0, random.Random(0)

    def __call__(self) -> float:
        return self.seconds

    def spend(self, milliseconds: float) -> None:
        self._load = 0.95 * self._load + self._random.gauss(0, 0.016)
        self.seconds += milliseconds / 1e3 * math.exp(self._load + self._random.gauss(0, 0.05))


def read_traces(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def scripted_target(tokenizer: Tokenizer, template: ChatTemplate | None, vocab_size: int) -> DrafterContext:
    """A target with a vocabulary and no network."""
    network: Any = SimpleNamespace(cache_specs=[], vocab_size=vocab_size, max_context=4096)
    backend, checkpoint = backend_for("cpu"), SimpleNamespace(tensors={})
    target = Model("scripted", "none", TARGET_BYTES, checkpoint, backend, network, tokenizer, template)
    return DrafterContext(target, backend.runtime(1), 4096, 64)


class ScriptedLoop(DecodeLoop):
    def __init__(
        self,
        ctx: DrafterContext,
        drafters: Sequence[Drafter],
        clock: Clock,
        cost: PassCost,
        schedule: str = "auto",
        max_draft: int = 31,
    ) -> None:
        super().__init__(ctx, drafters, DraftPolicy(schedule, max_draft, ctx.target.network.vocab_size), clock)
        ctx.caches.in_memory = False
        self.scripts: dict[RunningRequest, list[int]] = {}  # each request's prompt and answer

        def run(inputs: Sequence[SequenceInput]) -> PassOutput:
            for each in inputs:
                each.cache.extend(each.tokens, each.parents)
            clock.spend(cost(sum(len(each.tokens) for each in inputs)))
            return PassOutput(None, {})

        self._runner = SimpleNamespace(run=run)

    def answer(self, texts: Sequence[tuple[list[int], list[int]]], clients: int = 1) -> list[RunningRequest]:
        """Runs each prompt to the end of its answer, `clients` at a time, with nothing kept from one to the next."""
        self.scripts = {
            RunningRequest(self.ctx.target.tokenizer, Request(prompt, len(answer), GREEDY)): prompt + answer
            for prompt, answer in texts
        }
        batch = Batch(self, clients)
        batch.waiting += self.scripts
        while batch:
            for request in batch.step():
                if request.error:
                    raise request.error
        return list(self.scripts)

    def _pick(self, logits: object, row: int, request: RunningRequest) -> int:
        return self.scripts[request][len(request.token_ids)]
