"""The step: draft, schedule, verify, walk, commit. Plain decoding has no proposals; one request is a batch of one."""

import time
from collections.abc import Sequence

from tokenleap.backends.cache import forgets, with_kv_quant
from tokenleap.backends.interface import Array
from tokenleap.drafters.protocol import ROOT, Drafter, Host
from tokenleap.engine.request import Request, Slot
from tokenleap.engine.results import DrafterStats
from tokenleap.engine.scheduler import Clock, Scheduler
from tokenleap.engine.scores import score
from tokenleap.engine.tree import Policy, Tree
from tokenleap.errors import CheckpointError
from tokenleap.models.runner import Feed, Pass, Runner


class Loop:
    def __init__(
        self,
        host: Host,
        drafters: Sequence[Drafter],
        policy: Policy,
        clock: Clock = time.perf_counter,
        kv_quant: str = "none",
    ) -> None:
        self.host = host
        self.drafters = drafters
        self._clock = clock
        self._specs = with_kv_quant(host.target.network.cache_specs, kv_quant)
        self._scheduler = Scheduler(drafters, policy, clock)
        self._runner = Runner(host.target.network, host.runtime, [i for drafter in drafters for i in drafter.capture])

    def new_slot(self) -> Slot:
        cache = self.host.runtime.new_cache(self._specs, self.host.slots, self.host.most_pending)
        return Slot(cache, [drafter.new_state() for drafter in self.drafters])

    def held_bytes(self, slot: Slot) -> int:
        """About what the slot's text takes: in the target's layers, in their snapshots and in the drafters."""
        length, host = len(slot.cache.tokens), self.host
        total = sum(drafter.held_bytes(length) for drafter in self.drafters)
        for spec in self._specs:
            copies = 1 + slot.cache.num_snapshots * forgets(spec, host.slots, host.most_pending)
            total += copies * spec.bytes_read(length)
        return total

    def admit(self, request: Request, slot: Slot) -> None:
        """Gives the request a slot, and with it whatever start of its prompt the slot holds."""
        request.slot = slot
        request.stats.cached_tokens = slot.cache.reuse(request.text[:-1])  # the last token's logits are needed
        for drafter, state in zip(self.drafters, slot.states, strict=True):
            drafter.begin(state, request.text, request.stats.cached_tokens)
        if self.drafters:  # with none, decoding is plain even under a grammar or a prediction
            request.stats.by_drafter = {each.name: DrafterStats() for each in (*self.drafters, *request.drafters)}

    def release(self, request: Request) -> None:
        for drafter, state in zip(self.drafters, request.slot.states, strict=True):
            drafter.end(state, request.text)

    def forget(self, slots: Sequence[Slot]) -> None:
        """Drops what the slots hold and all that was learnt from text. What passes cost is a fact of the machine."""
        self._scheduler.forget()
        for index, drafter in enumerate(self.drafters):
            drafter.forget()
            for slot in slots:
                drafter.begin(slot.states[index], [], 0)
        for slot in slots:
            slot.cache.reuse([])

    def step(self, requests: Sequence[Request]) -> None:
        """One target pass: a round for each request that is decoding, and a chunk of prefill for the others.

        What goes wrong for one request after the pass becomes its `error`, and the others go on.
        """
        started = self._clock()
        decoding = [request for request in requests if request.decoding]
        chunks = self._prefill_chunks([request for request in requests if not request.decoding])
        plan = self._scheduler.plan(decoding, sum(len(feed.tokens) for _, feed in chunks))

        drafted = self._clock()
        feeds = [_tree_feed(tree, nodes) for tree, nodes in zip(plan.trees, plan.nodes, strict=True)]
        result = self._runner.run(feeds + [feed for _, feed in chunks])

        row = 0
        for tree, nodes in zip(plan.trees, plan.nodes, strict=True):
            with tree.request.containing_failure():
                self._commit(tree.request, result, row, self._walk(tree, nodes, result.logits, row))
            row += len(nodes)
        logits_row = row
        for request, feed in chunks:
            with request.containing_failure():
                self._commit(request, result, row, range(len(feed.tokens)))
                if len(feed.cache.tokens) in request.snapshots:
                    feed.cache.snapshot()
                if feed.num_logits:
                    request.emit(self._next_token(result.logits, logits_row, request), None)
            row, logits_row = row + len(feed.tokens), logits_row + feed.num_logits

        ended = self._clock()
        if not chunks:
            self._scheduler.learn_cost(plan, ended - drafted)
        for request in decoding:
            request.stats.steps += 1
            request.stats.decode_seconds += ended - started
        for request, _ in chunks:
            request.stats.prefill_seconds += ended - started

    def _prefill_chunks(self, requests: Sequence[Request]) -> list[tuple[Request, Feed]]:
        """The prompt that is nearest its end goes first, so that a short one does not wait for a long one."""
        chunks, room = [], self.host.batch
        for request in sorted(requests, key=lambda request: len(request.text) - len(request.slot.cache.tokens)):
            cache = request.slot.cache
            pause = next((length for length in request.snapshots if length > len(cache.tokens)), None)
            if tokens := request.text[len(cache.tokens) : pause][:room]:
                reaches_end = len(cache.tokens) + len(tokens) == len(request.text)
                chunks.append((request, Feed.chain(cache, tokens, int(reaches_end))))
                room -= len(tokens)
        return chunks

    def _walk(self, tree: Tree, nodes: list[int], logits: Array, first_row: int) -> list[int]:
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
            self._scheduler.learn_outcome(tree, node, token)
            node = tree.children[node].get(token, -1)
            request.emit(token, tree.drafters[node] if node in rows else None)
        return path

    def _next_token(self, logits: Array, row: int, request: Request) -> int:
        token = self._pick(logits, row, request)
        if request.num_likeliest is not None and token not in request.end_tokens:
            request.scores.append(score(self.host.runtime.to_numpy(logits[[row]])[0], token, request.num_likeliest))
        return token

    def _pick(self, logits: Array, row: int, request: Request) -> int:
        best = self.host.runtime.rank(logits, row, request.choice(), 1)
        if not best:
            raise CheckpointError(
                f"{self.host.target.name} gave logits that are not finite; its weights may be damaged"
            )
        return best[0][0]

    def _commit(self, request: Request, result: Pass, first_row: int, path: Sequence[int]) -> None:
        for drafter, state in zip(self.drafters, request.slot.states, strict=True):
            if drafter.capture:
                drafter.commit(state, result.states, [first_row + row for row in path])
        request.slot.cache.keep(path)


def _tree_feed(tree: Tree, nodes: list[int]) -> Feed:
    rows = {-1: -1} | {node: row for row, node in enumerate(nodes)}
    tokens = [tree.tokens[node] for node in nodes]
    return Feed(tree.request.slot.cache, tokens, [rows[tree.parents[node]] for node in nodes], len(nodes))
