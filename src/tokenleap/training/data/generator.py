"""Has the target write the training text, many sequences at once, in the loop that serves it."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.interface import Array, Runtime, SamplingFilter, SamplingRule
from tokenleap.drafters.protocol import Drafter, DrafterContext
from tokenleap.engine.batch import Batch
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.prefix_cache.pool import PrefixCache
from tokenleap.engine.request import Request
from tokenleap.engine.sampling import Sampling
from tokenleap.engine.tree import DraftPolicy
from tokenleap.models.loading import Model
from tokenleap.training.data.dataset import TOP_K, Sample, to_bfloat16
from tokenleap.training.data.prompts import MAX_OWN_PROMPT_TOKENS, OwnPrompts, Task, UserPrompts

MAX_ANSWER_TOKENS = 192
_SHORTEST_CUT = 16
_CACHE_BUDGET = 2e9  # bytes, for all the sequences that are being written
_UNFILTERED = SamplingRule(SamplingFilter(0, 0, 1, 0), 0)


_Rows = list[NDArray[np.uint16]]


class _Recorder(Drafter):
    """Proposes nothing. It is a drafter so as to be given the target's states."""

    name = "recorder"

    def __init__(self, capture: Sequence[int], runtime: Runtime) -> None:
        self.capture, self._runtime = capture, runtime

    def new_state(self) -> _Rows:
        return []

    def begin(self, state: _Rows, prompt: list[int], cached: int) -> None:
        del state[cached:]

    def commit(self, state: _Rows, captured: Mapping[int, Array], rows: list[int]) -> None:
        state.extend(
            to_bfloat16(self._runtime.to_numpy(self._runtime.join([captured[i][rows] for i in self.capture], 1)))
        )


@dataclass
class _Writing:
    task: Task
    choices: dict[int, list[tuple[int, float]]] = field(default_factory=dict)  # by position


class _WritingLoop(DecodeLoop):
    def __init__(self, ctx: DrafterContext, capture: Sequence[int]) -> None:
        super().__init__(ctx, [_Recorder(capture, ctx.runtime)], DraftPolicy("chain", 0, ctx.target.network.vocab_size))
        self.writings: dict[Request, _Writing] = {}
        self.features: dict[Request, _Rows] = {}

    def _next_token(self, logits: Array, row: int, request: Request) -> int:
        self.writings[request].choices[len(request.token_ids)] = self.ctx.runtime.rank(logits, row, _UNFILTERED, TOP_K)
        return super()._next_token(logits, row, request)

    def release(self, request: Request) -> None:
        self.features[request] = list(request.sequence.states[0])


class Writer:
    def __init__(
        self,
        target: Model,
        capture: Sequence[int],
        prompts: OwnPrompts | UserPrompts,
        context: int,
        threads: int | None,
    ) -> None:
        self._target, self._prompts, self._context = target, prompts, context
        usual = sum(spec.bytes_read(512) for spec in target.network.cache_specs)
        self._parallel = int(min(max(_CACHE_BUDGET // usual, 2), 48 if target.backend.device == "cpu" else 128))
        ctx = DrafterContext(
            target, target.backend.runtime(threads), context + 8, target.backend.prefill_chunk, max_expanded=1
        )
        self._loop = _WritingLoop(ctx, capture)
        self._batch = Batch(self._loop, PrefixCache(self._loop, self._parallel, math.inf), self._parallel)
        self.num_started = 0

    @property
    def tokens_under_way(self) -> int:
        return sum(len(request.token_ids) for request in self._answering())

    @property
    def kinds_under_way(self) -> set[bool]:
        """Whether each is held out."""
        return {self._loop.writings[request].task.held_out for request in self._answering()}

    def passes(self, first_number: int, seed: int) -> Iterator[list[Sample]]:
        """The sequences that each pass completes, without end."""
        rng = random.Random(f"{seed} {first_number}")
        while True:
            while len(self._batch) < self._parallel:
                self._batch.waiting.append(
                    self._request(_Writing(self._prompts.task(first_number + self.num_started, rng)), rng)
                )
                self.num_started += 1
            done = []
            for request in self._batch.step():
                if request.error:
                    raise request.error
                if request.over and (sample := self._finish(request, rng)):
                    done.append(sample)
            yield done

    def unfinished(self) -> list[Sample]:
        """Ends the sequences that are being answered, as they stand."""
        answering = self._answering()
        for request in answering:
            self._batch.remove(request)
        return [sample for request in answering if (sample := self._finish(request, random.Random(0)))]

    def _answering(self) -> list[Request]:
        """Those with enough of an answer to learn from."""
        writings = self._loop.writings
        return [
            r for r in self._batch.running if r.stats.generated >= _SHORTEST_CUT and writings[r].task.closing is None
        ]

    def _request(self, writing: _Writing, rng: random.Random) -> Request:
        task, seed = writing.task, rng.getrandbits(31)
        if task.closing is not None:
            longest, sampling = MAX_OWN_PROMPT_TOKENS, Sampling(0.9, 64, 0.98, seed=seed)
        else:  # held-out text is greedy, so that agreeing with it is being accepted
            longest, sampling = MAX_ANSWER_TOKENS, Sampling(0 if task.held_out else 0.6, seed=seed)
        room = self._context - len(task.prompt) - len(task.closing or ()) - (task.closing is not None)
        request = Request(self._target.tokenizer, task.prompt, max(min(longest, room), 1), sampling, [])
        self._loop.writings[request] = writing
        return request

    def _finish(self, request: Request, rng: random.Random) -> Sample | None:
        writing, features = self._loop.writings.pop(request), self._loop.features.pop(request)
        task, text = writing.task, request.token_ids
        if task.closing is not None:
            writing.choices.pop(len(text), None)
            writing.task = Task(text + task.closing, None, task.held_out)
            self._batch.waiting.appendleft(self._request(writing, rng))  # first, so that it gets its own slot back
            return None
        if len(text) in writing.choices:
            text = [*text, max(writing.choices[len(text)], key=lambda pair: pair[0] in request.end_tokens)[0]]
        if len(text) - len(task.prompt) < 2:
            return None
        likeliest, shares = np.zeros((len(text), TOP_K), np.int32), np.zeros((len(text), TOP_K), np.float16)
        for position, ranked in writing.choices.items():
            likeliest[position, : len(ranked)], shares[position, : len(ranked)] = zip(*ranked, strict=True)
        rows = np.stack([*features[: len(text) - 1], np.zeros_like(features[0])])
        return Sample(len(task.prompt), task.held_out, np.array(text, np.int32), rows, likeliest, shares)
