"""The scheduler under load, on a simulated machine: the test's clock moves by what each pass is said to cost."""

import math
import random
from collections import Counter

import pytest
from support import tiny
from support.scripted import GREEDY

from tokenleap.drafters.protocol import ROOT, Drafter, DrafterContext, DraftPass
from tokenleap.engine.batch import Batch
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.request import Request
from tokenleap.engine.running import RunningRequest
from tokenleap.engine.tree import DraftPolicy

TEXT = tiny.some_tokens(400, seed=1)
MACHINES = {  # milliseconds by rows
    "few free rows": lambda rows: max(30 + rows, 8.5 * rows),
    "many free rows": lambda rows: max(30 + rows / 2, 2.5 * rows),
    "tiles of four": lambda rows: 8 + 26 * math.ceil(rows / 4) + rows,
}


class Guesser(Drafter):
    """Like a small model, it reads what it may of each prompt, and then takes one pass for each token of depth."""

    name, relative_cost = "guesser", 0.1

    def __init__(self, run, hit_rates):
        self._run, self._hit_rates, self._read = run, hit_rates, Counter()

    def propose(self, trees, states):
        nodes, depth = [ROOT if tree.max_depth else None for tree in trees], 0
        read = Counter({tree.token_ids[0]: min(self._run.unread, tree.max_backlog) for tree in trees})
        while rows := sum(node is not None for node in nodes):
            backlog = (read - self._read).total()
            yield DraftPass([[] if node is None else [node] for node in nodes], rows, backlog, repeats=True)
            self._read |= read
            self._run.spend(rows + backlog, 0.1)
            for i, tree in enumerate(trees):
                if nodes[i] is not None:
                    position, rate = (
                        len(tree.token_ids) + depth,
                        self._hit_rates[tree.token_ids[0] % len(self._hit_rates)],
                    )
                    wrong = random.Random(1000 * tree.token_ids[0] + position).random() > rate
                    nodes[i] = tree.add_proposal(self.name, nodes[i], (TEXT[position] + wrong) % 256, max(rate, 0.2))
            depth += 1


class Run:
    """Each client has two answers in turn. A request is known by its first token."""

    def __init__(self, target, machine, clients, hit_rates=None, unread=0):
        self.unread = unread  # Each prompt is this long to the drafter.
        self.now, self._cost, self._noise = 0.0, MACHINES[machine], random.Random(0)
        ctx = DrafterContext(target, target.backend.runtime(1), 500, 64)
        drafters = [Guesser(self, hit_rates)] if hit_rates else []
        loop = DecodeLoop(ctx, drafters, DraftPolicy("auto", 31, tiny.VOCAB), clock=lambda: self.now / 1e3)
        loop._pick = lambda logits, row, request: TEXT[len(request.token_ids)]
        run = loop._runner.run
        self.passes = []  # each one's rows, by request

        def timed(sequences):
            self.passes.append({(feed.cache.tokens or feed.tokens)[0]: len(feed.tokens) for feed in sequences})
            self.spend(sum(self.passes[-1].values()))
            return run(sequences)

        loop._runner.run = timed
        batch = Batch(loop, clients)
        requests = [RunningRequest(target.tokenizer, Request([i, 0], 150 + 3 * i, GREEDY)) for i in range(2 * clients)]
        batch.waiting += requests
        while batch:
            batch.step()
        assert [request.finish_reason for request in requests] == ["length"] * len(requests)
        self.depth = sum(r.stats.drafted for r in requests) / sum(r.stats.steps for r in requests)

    def spend(self, rows, share=1.0):
        self.now += share * self._cost(rows) * self._noise.uniform(0.95, 1.05)


@pytest.mark.slow
@pytest.mark.parametrize("hit_rate", [0.0, 0.5, 0.85])
@pytest.mark.parametrize("machine", MACHINES)
def test_drafting_shrinks_with_load_and_never_loses_to_plain_batching(target, machine, hit_rate):
    loads = (1, 2, 4, 8)
    runs = [Run(target, machine, clients, [hit_rate]) for clients in loads]
    gains = [Run(target, machine, clients).now / run.now for clients, run in zip(loads, runs, strict=True)]
    assert min(gains) >= 0.97
    if hit_rate:
        assert gains[0] > 1.2
        assert runs[0].depth > runs[2].depth and runs[1].depth > runs[3].depth


def test_no_draft_network_runs_for_a_batch_that_leaves_no_row_free(target, monkeypatch):
    sizes, propose = [], Guesser.propose
    monkeypatch.setattr(
        Guesser, "propose", lambda self, trees, states: sizes.append(len(trees)) or propose(self, trees, states)
    )
    Run(target, "few free rows", 8, [0.85])
    assert sizes and sizes.count(8) < 10  # of about 300 passes


@pytest.mark.parametrize(
    ("machine", "clients", "least_gain"),
    [("few free rows", 3, 0.98), ("few free rows", 4, 0.98), ("tiles of four", 6, 0.98), ("many free rows", 4, 1.2)],
)
def test_in_a_batch_a_draft_reads_no_more_of_the_prompts_than_it_repays(target, machine, clients, least_gain):
    plain, drafted = (Run(target, machine, clients, hit_rates, unread=300) for hit_rates in (None, [0.55]))
    assert plain.now / drafted.now >= least_gain


def test_rows_go_to_the_requests_that_will_keep_them(target):
    passes = [rows for rows in Run(target, "tiles of four", 2, [0.9, 0.2]).passes[1:] if rows.keys() == {0, 1}]
    easy, hard = (sum(rows[request] - 1 for rows in passes) for request in (0, 1))
    assert easy > 3 * hard
