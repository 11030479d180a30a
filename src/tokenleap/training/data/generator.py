"""Generates the training text with the target, in batches, using the decode loop that serves requests."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.blocks import BlockTable
from tokenleap.backends.budget import MemoryBudget
from tokenleap.backends.interface import Array, SamplingFilter, SamplingRule
from tokenleap.drafters.protocol import Drafter, DrafterContext
from tokenleap.engine.batch import Batch
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.request import Request
from tokenleap.engine.running import RunningRequest
from tokenleap.engine.sampling import Sampling
from tokenleap.engine.tree import DraftPolicy
from tokenleap.models.loading import Model
from tokenleap.prefix_cache.prefixes import CacheManager
from tokenleap.training.data.dataset import TOP_K, Sample, to_bfloat16
from tokenleap.training.data.prompts import MAX_GENERATED_PROMPT_TOKENS, GeneratedPrompts, PromptTask, UserPrompts

MAX_ANSWER_TOKENS = 192
_MIN_PARTIAL_ANSWER = 16  # An unfinished answer of fewer tokens is dropped.
_KV_CACHE_BYTES = 2e9  # All sequences in the batch share this.
_UNFILTERED = SamplingRule(SamplingFilter(0, 0, 1, 0), 0)


@dataclass
class _HiddenStates:
    table: BlockTable
    features: NDArray[np.uint16] | None = None  # The table is copied here when its request leaves the batch.


class _StateRecorder(Drafter):
    """A drafter that proposes nothing and keeps the target's hidden states for every committed token."""

    name = "recorder"

    def __init__(self, capture: Sequence[int], ctx: DrafterContext) -> None:
        self.capture, self._runtime = capture, ctx.runtime
        self._pool = ctx.rows_pool(len(capture) * ctx.target.network.sizes.hidden)

    def new_state(self) -> _HiddenStates:
        return _HiddenStates(BlockTable(self._pool))

    def tables(self, state: _HiddenStates) -> list[BlockTable]:
        return [state.table]

    def commit(self, state: _HiddenStates, captured: Mapping[int, Array], rows: list[int]) -> None:
        state.table.append_rows(self._runtime.join([captured[i][rows] for i in self.capture], 1))

    def end(self, state: _HiddenStates, token_ids: list[int]) -> None:
        table, runtime = state.table, self._runtime
        if table.length:
            state.features = to_bfloat16(runtime.to_numpy(runtime.join([*table.row_views(0, table.length)], 0)))


@dataclass
class _Record:
    task: PromptTask
    # Each position has the target's likeliest tokens, with their probabilities.
    top_k: dict[int, list[tuple[int, float]]] = field(default_factory=dict)
    hidden: _HiddenStates | None = None


class DataGenerator:
    def __init__(
        self,
        target: Model,
        capture: Sequence[int],
        prompts: GeneratedPrompts | UserPrompts,
        context: int,
        threads: int | None,
    ) -> None:
        self._target, self._prompts, self._context = target, prompts, context
        sequence_bytes = sum(spec.bytes_read(512) for spec in target.network.cache_specs)
        most = 48 if target.backend.device.endswith("cpu") else 128
        self._parallel = int(min(max(_KV_CACHE_BYTES // sequence_bytes, 2), most))
        sequence_bytes += 512 * 4 * len(capture) * target.network.sizes.hidden
        runtime, caches = (
            target.backend.runtime(threads),
            CacheManager(MemoryBudget(1.5 * self._parallel * sequence_bytes)),
        )
        ctx = DrafterContext(target, runtime, context + 8, target.backend.prefill_chunk, max_expanded=1, caches=caches)
        plain = DraftPolicy("chain", 0, target.network.vocab_size)
        loop = DecodeLoop(ctx, [_StateRecorder(capture, ctx)], plain, on_logits=self._record_position)
        self._runtime, self._batch = runtime, Batch(loop, self._parallel)
        self._records: dict[RunningRequest, _Record] = {}
        self.num_started = 0

    @property
    def tokens_in_flight(self) -> int:
        return sum(len(request.token_ids) for request in self._answering())

    @property
    def splits_in_flight(self) -> set[bool]:
        """The `held_out` values of the samples that `unfinished` would return."""
        return {self._records[request].task.held_out for request in self._answering()}

    def passes(self, indices: Iterator[int], rng: random.Random) -> Iterator[list[Sample]]:
        """Runs passes forever on the tasks with these indices, and yields the samples that each pass completed."""
        while True:
            while len(self._batch) < self._parallel:
                self._batch.waiting.append(self._request(_Record(self._prompts.task(next(indices), rng)), rng))
                self.num_started += 1
            done = []
            for request in self._batch.step():
                if request.error:
                    raise request.error
                if request.over and (sample := self._finish(request, rng)):
                    done.append(sample)
            yield done

    def unfinished(self) -> list[Sample]:
        """Stops the answers in progress, and returns them as truncated samples."""
        answering = self._answering()
        for request in answering:
            self._batch.remove(request)
        return [sample for request in answering if (sample := self._finish(request, random.Random(0)))]

    def _record_position(self, request: RunningRequest, logits: Array, row: int) -> None:
        record = self._records[request]
        record.top_k[len(request.token_ids)] = self._runtime.rank(logits, row, _UNFILTERED, TOP_K)
        (record.hidden,) = request.sequence.states  # A request that was preempted has a new state.

    def _answering(self) -> list[RunningRequest]:
        """The running requests whose answer is long enough to train on."""
        return [
            r
            for r in self._batch.running
            if r.stats.generated >= _MIN_PARTIAL_ANSWER and self._records[r].task.suffix is None
        ]

    def _request(self, record: _Record, rng: random.Random) -> RunningRequest:
        task, seed = record.task, rng.getrandbits(31)
        if task.suffix is not None:
            max_tokens, sampling = MAX_GENERATED_PROMPT_TOKENS, Sampling(0.9, 64, 0.98, seed=seed)
        else:  # Held-out text is greedy, so a proposal that matches it would be accepted.
            max_tokens, sampling = MAX_ANSWER_TOKENS, Sampling(0 if task.held_out else 0.6, seed=seed)
        room = self._context - len(task.prompt) - len(task.suffix or ()) - (task.suffix is not None)
        request = RunningRequest(self._target.tokenizer, Request(task.prompt, max(min(max_tokens, room), 1), sampling))
        self._records[request] = record
        return request

    def _finish(self, request: RunningRequest, rng: random.Random) -> Sample | None:
        """Returns a finished answer as a sample. A finished prompt is queued to be answered, and gives None."""
        record = self._records.pop(request)
        task, text = record.task, request.token_ids
        if task.suffix is not None:
            record.top_k.pop(len(text), None)
            record.task = PromptTask(text + task.suffix, None, task.held_out)
            # The answer goes first, to reuse its cached prefix.
            self._batch.waiting.appendleft(self._request(record, rng))
            return None
        if len(text) in record.top_k:  # The answer stopped at an end token, which `token_ids` leaves out.
            text = [*text, max(record.top_k[len(text)], key=lambda pair: pair[0] in request.end_tokens)[0]]
        if len(text) - len(task.prompt) < 2:
            return None
        top_ids, top_probs = np.zeros((len(text), TOP_K), np.int32), np.zeros((len(text), TOP_K), np.float16)
        for position, ranked in record.top_k.items():
            top_ids[position, : len(ranked)], top_probs[position, : len(ranked)] = zip(*ranked, strict=True)
        assert record.hidden and record.hidden.features is not None
        features = record.hidden.features
        rows = np.concatenate([features[: len(text) - 1], np.zeros_like(features[:1])])
        return Sample(len(task.prompt), task.held_out, np.array(text, np.int32), rows, top_ids, top_probs)
