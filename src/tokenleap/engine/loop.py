"""The step: draft, schedule, verify, walk, commit. Plain decoding has no proposals; one request is a batch of one."""

import time
from collections.abc import Sequence
from pathlib import Path

from tokenleap.backends.cache import needs_snapshots, with_kv_quant
from tokenleap.backends.interface import Array
from tokenleap.drafters.protocol import ROOT, Drafter, DrafterContext
from tokenleap.engine.logprobs import token_logprobs
from tokenleap.engine.request import Request, SequenceState
from tokenleap.engine.results import DrafterStats
from tokenleap.engine.scheduling.profile import Profile
from tokenleap.engine.scheduling.scheduler import Clock, Scheduler
from tokenleap.engine.tree import DraftPolicy, MergedTree
from tokenleap.errors import CheckpointError
from tokenleap.models.runner import ModelRunner, PassOutput, SequenceInput


class DecodeLoop:
    def __init__(
        self,
        ctx: DrafterContext,
        drafters: Sequence[Drafter],
        policy: DraftPolicy,
        clock: Clock = time.perf_counter,
        kv_quant: str = "none",
        profile_path: Path | None = None,
    ) -> None:
        self.ctx = ctx
        self.drafters = drafters
        self._clock = clock
        self._specs = with_kv_quant(ctx.target.network.cache_specs, kv_quant)
        self._scheduler = Scheduler(drafters, policy, clock, Profile([d.name for d in drafters], profile_path))
        self._runner = ModelRunner(
            ctx.target.network, ctx.runtime, [i for drafter in drafters for i in drafter.capture]
        )

    def new_sequence(self) -> SequenceState:
        cache = self.ctx.runtime.new_cache(self._specs, self.ctx.slots, self.ctx.max_pending)
        return SequenceState(cache, [drafter.new_state() for drafter in self.drafters])

    def held_bytes(self, sequence: SequenceState) -> int:
        """About what the sequence's text takes: in the target's layers, in their snapshots and in the drafters."""
        length, ctx = len(sequence.cache.tokens), self.ctx
        total = sum(drafter.held_bytes(length) for drafter in self.drafters)
        for spec in self._specs:
            copies = 1 + sequence.cache.num_snapshots * needs_snapshots(spec, ctx.slots, ctx.max_pending)
            total += copies * spec.bytes_read(length)
        return total

    def admit(self, request: Request, sequence: SequenceState) -> None:
        """Gives the request a sequence, and with it whatever start of its prompt is cached there."""
        request.sequence = sequence
        request.stats.cached_tokens = sequence.cache.reuse(request.token_ids[:-1])  # the last token's logits are needed
        for drafter, state in zip(self.drafters, sequence.states, strict=True):
            drafter.begin(state, request.token_ids, request.stats.cached_tokens)
        if self.drafters:  # with none, decoding is plain even under a grammar or a prediction
            request.stats.by_drafter = {each.name: DrafterStats() for each in (*self.drafters, *request.drafters)}
            self._scheduler.admit(request)

    def release(self, request: Request) -> None:
        for drafter, state in zip(self.drafters, request.sequence.states, strict=True):
            drafter.end(state, request.token_ids)
        self._scheduler.release(request)

    def store_nothing(self) -> None:
        """From now on, what the scheduler measures is not written to disk."""
        self._scheduler.profile.path = None

    def reset(self, sequences: Sequence[SequenceState]) -> None:
        """Empties the sequences, and drops lookup's history and the drafters' calibrations."""
        self._scheduler.reset()
        for index, drafter in enumerate(self.drafters):
            drafter.reset()
            for sequence in sequences:
                drafter.begin(sequence.states[index], [], 0)
        for sequence in sequences:
            sequence.cache.reuse([])

    def step(self, requests: Sequence[Request]) -> None:
        """One target pass: a draft tree for each request that is decoding, and a chunk of prefill for the others.

        What goes wrong for one request after the pass becomes its `error`, and the others go on.
        """
        started = self._clock()
        decoding = [request for request in requests if request.decoding]
        chunks = self._prefill_chunks([request for request in requests if not request.decoding])
        scheduled = self._scheduler.schedule(decoding, sum(len(chunk.tokens) for _, chunk in chunks))
        drafts = list(zip(scheduled.trees, scheduled.nodes, strict=True))

        drafted = self._clock()
        inputs = [_tree_input(tree, nodes) for tree, nodes in drafts] + [chunk for _, chunk in chunks]
        result = self._runner.run(inputs)

        row = 0
        for tree, nodes in drafts:
            with tree.request.containing_failure():
                self._commit(tree.request, result, row, self._walk(tree, nodes, result.logits, row))
            row += len(nodes)
        logits_row = row
        for request, chunk in chunks:
            with request.containing_failure():
                self._commit(request, result, row, range(len(chunk.tokens)))
                if len(chunk.cache.tokens) in request.snapshots:
                    chunk.cache.snapshot()
                if chunk.num_logits:
                    request.emit(self._next_token(result.logits, logits_row, request), None)
            row, logits_row = row + len(chunk.tokens), logits_row + chunk.num_logits

        ended = self._clock()
        self._scheduler.observe_pass(scheduled.trees, inputs, ended - drafted)
        for request in decoding:
            request.stats.steps += 1
            request.stats.decode_seconds += ended - started
        for request, _ in chunks:
            request.stats.prefill_seconds += ended - started

    def _prefill_chunks(self, requests: Sequence[Request]) -> list[tuple[Request, SequenceInput]]:
        """The prompt that is nearest its end goes first, so that a short one does not wait for a long one."""
        chunks, room = [], self.ctx.prefill_chunk
        for request in sorted(
            requests, key=lambda request: len(request.token_ids) - len(request.sequence.cache.tokens)
        ):
            cache = request.sequence.cache
            pause = next((length for length in request.snapshots if length > len(cache.tokens)), None)
            if tokens := request.token_ids[len(cache.tokens) : pause][:room]:
                reaches_end = len(cache.tokens) + len(tokens) == len(request.token_ids)
                chunks.append((request, SequenceInput.chain(cache, tokens, int(reaches_end))))
                room -= len(tokens)
        return chunks

    def _walk(self, tree: MergedTree, nodes: list[int], logits: Array, first_row: int) -> list[int]:
        """Emits the target's own choice at the root, and goes on from each child that held it. Returns the rows walked.

        Proposals only decide which rows exist. Each token is picked by the request's rule from logits that are bit for
        bit those of plain decoding, with noise that depends on its position alone, so the text cannot differ.
        """
        request, rows = tree.request, {node: row for row, node in enumerate(nodes)}
        for node in nodes[1:]:
            request.stats.by_drafter[tree.drafters[node] or ""].drafted += 1
        path, node = [], ROOT
        while node in rows and not request.finish_reason:
            path.append(rows[node])
            token = self._next_token(logits, first_row + rows[node], request)
            self._scheduler.observe_token(tree, node, token)
            node = tree.children[node].get(token, -1)
            request.emit(token, tree.drafters[node] if node in rows else None)
        return path

    def _next_token(self, logits: Array, row: int, request: Request) -> int:
        token = self._pick(logits, row, request)
        if request.num_top_logprobs is not None and token not in request.end_tokens:
            request.logprobs.append(
                token_logprobs(self.ctx.runtime.to_numpy(logits[[row]])[0], token, request.num_top_logprobs)
            )
        return token

    def _pick(self, logits: Array, row: int, request: Request) -> int:
        best = self.ctx.runtime.rank(logits, row, request.sampling_rule(), 1)
        if not best:
            raise CheckpointError(f"{self.ctx.target.name} gave logits that are not finite; its weights may be damaged")
        return best[0][0]

    def _commit(self, request: Request, result: PassOutput, first_row: int, path: Sequence[int]) -> None:
        for drafter, state in zip(self.drafters, request.sequence.states, strict=True):
            if drafter.capture:
                drafter.commit(state, result.states, [first_row + row for row in path])
        request.sequence.cache.keep(path)


def _tree_input(tree: MergedTree, nodes: list[int]) -> SequenceInput:
    rows = {-1: -1} | {node: row for row, node in enumerate(nodes)}
    tokens = [tree.tokens[node] for node in nodes]
    return SequenceInput(tree.request.sequence.cache, tokens, [rows[tree.parents[node]] for node in nodes], len(nodes))
