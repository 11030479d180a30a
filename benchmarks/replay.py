"""Judges the scheduler on recorded traces and simulated machines. It needs no model, and is deterministic.

    python benchmarks/replay.py [--max-tokens N]
    python benchmarks/replay.py --record MODEL     # writes traces.jsonl again, from the built-in suite

A trace is a greedy answer, with the universal drafter's proposals at each of its positions. In the replay, lookup is
real, and a stand-in for that drafter makes the recorded proposals. Figures are speeds over plain decoding's.
"""

import argparse
import json
import zlib
from collections.abc import Sequence
from statistics import geometric_mean
from types import SimpleNamespace
from typing import Any

from simulation import GREEDY, MACHINES, TRACES, Clock, PassCost, ScriptedLoop, read_traces, scripted_target

from tokenleap import Engine, load_model
from tokenleap.bench.suite import read_suite
from tokenleap.cli.terminal import print_table
from tokenleap.drafters.lookup import LookupDraft
from tokenleap.drafters.protocol import ROOT, Drafter, DraftPass, DraftPasses, DraftTree
from tokenleap.prefix_cache.keys import TextKeys

VOCAB_SIZE = 1 << 18
Trace = dict[str, Any]


class RecordedDrafter(Drafter):
    """Costs what a small model does. Off the answer's path it is as confident as on it, and wrong."""

    name = "recorded"

    def __init__(self, traces: Sequence[Trace], clock: Clock, cost: PassCost, relative_cost: float) -> None:
        self._traces = {tuple(trace["prompt"]): trace for trace in traces}
        self._clock, self._cost, self.relative_cost = clock, cost, relative_cost

    def new_state(self) -> SimpleNamespace:
        return SimpleNamespace()

    def begin(self, state: SimpleNamespace, prompt: list[int], cached: int, keys: TextKeys) -> None:
        state.trace, state.read, state.skipped = self._traces.get(tuple(prompt)), 0, 0

    def propose(self, trees: Sequence[DraftTree], states: Sequence[SimpleNamespace]) -> DraftPasses:
        self._clock.spend(0.1)  # for being asked
        unread = [self._unread(tree, state) for tree, state in zip(trees, states, strict=True)]
        expanded: list[dict[int, int | None]] = [{} for _ in trees]  # node -> its place in the answer, if on the path
        while any(nodes := [tree.frontier(done) for tree, done in zip(trees, expanded, strict=True)]):
            backlog = sum(count for count in unread if count > 8)
            rows = sum(map(len, nodes)) + sum(unread) - backlog
            yield DraftPass(nodes, rows, backlog, repeats=True)
            self._clock.spend(self._cost(rows) + (self._cost(backlog) if backlog else 0))
            for tree, state, count, own, done in zip(trees, states, unread, nodes, expanded, strict=True):
                state.skipped = (
                    max(state.skipped + len(tree.token_ids) - 1 - state.read - count, 0) if count else state.skipped
                )
                state.read = max(state.read, len(tree.token_ids))
                for node in own:
                    self._expand(tree, state, node, done)
            unread = [0] * len(trees)

    def _unread(self, tree: DraftTree, state: SimpleNamespace) -> int:
        """As `Window` does, it reads only the end of a text that is too long, and all of it when that is allowed."""
        length, limit = len(tree.token_ids) - 1, getattr(tree, "max_backlog", 1 << 30)
        return length if state.skipped and length <= limit else max(min(length - state.read, limit), 0)

    def _expand(self, tree: DraftTree, state: SimpleNamespace, node: int, places: dict[int, int | None]) -> None:
        trace, start = state.trace, len(tree.token_ids) - len(state.trace["prompt"])
        above = start - 1 if node == ROOT else places[tree.parents[node]]
        on_path = above is not None and trace["answer"][above] == tree.tokens[node]
        places[node] = above + 1 if on_path else None
        place = above + 1 if on_path else zlib.crc32(b"%d %d" % (start, node))
        for token, confidence in trace["proposals"][place % len(trace["proposals"])]:
            tree.add_proposal(self.name, node, token if on_path else VOCAB_SIZE - 1 - token, confidence)
        if on_path:
            state.read = max(state.read, len(trace["prompt"]) + place)


def spoiled(trace: Trace) -> Trace:
    """As a draft that is confident and never right would have recorded it."""
    return trace | {
        "proposals": [[(token + 1, confidence) for token, confidence in each] for each in trace["proposals"]]
    }


def gain(traces: Sequence[Trace], machine: str, clients: int, max_tokens: int, *, lookup_only: bool) -> float:
    """One client's engine is reset for each request, as in `tokenleap bench`, and its prefill is left out."""
    target_cost, draft_cost = MACHINES[machine]
    ctx = scripted_target(SimpleNamespace(end_tokens=frozenset(), piece=lambda token: b""), None, VOCAB_SIZE)
    texts = [(trace["prompt"], trace["answer"][:max_tokens]) for trace in traces]
    seconds = []
    for drafting in (False, True):
        clock = Clock()
        recorded = RecordedDrafter(traces, clock, draft_cost, draft_cost(1) / target_cost(1))
        drafters = [LookupDraft().drafter(ctx), recorded][: 1 if lookup_only else 2] if drafting else []
        loop = ScriptedLoop(ctx, drafters, clock, target_cost)
        if clients > 1:
            for first in range(0, len(texts), 3):  # several rounds in other orders, since one has few steps
                loop.reset()
                loop.answer(texts[first:] + texts[:first], clients)
            seconds.append([clock.seconds])
        else:
            seconds.append([loop.reset() or loop.answer([text])[0].stats.decode_seconds for text in texts])
    return geometric_mean(plain / drafted for plain, drafted in zip(*seconds, strict=True))


def record(model: str) -> None:
    target = load_model(model)
    cases, engine = read_suite(None), Engine(target, "universal", schedule="tree", max_draft=3)
    results = Engine(target, "none").generate_batch(
        [c.messages for c in cases], max_tokens=160, sampling=GREEDY, think=False
    )
    real, lines = engine._core._loop, []
    for case, result in zip(cases, results, strict=True):
        prompt, proposals = target.template.encode(case.messages, enable_thinking=False), [[]]
        loop = ScriptedLoop(real.ctx, real.drafters, Clock(), MACHINES["2 cores"][0], "tree", 3)
        schedule = loop._scheduler.schedule

        def one_token_at_a_time(*arguments: Any, schedule: Any = schedule, proposals: Any = proposals) -> Any:
            output = schedule(*arguments)
            for tree, nodes in zip(output.trees, output.nodes, strict=True):
                proposals.append([(t, round(c, 2)) for t, c in tree.proposals[ROOT].get("universal", {}).items()])
                del nodes[1:]
            return output

        loop._scheduler.schedule = one_token_at_a_time
        loop.answer([(prompt, result.tokens)])
        trace = {"task": case.task, "messages": case.messages, "text": result.text}
        lines.append(trace | {"prompt": prompt, "answer": result.tokens, "proposals": proposals})
    TRACES.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", metavar="MODEL")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    if args.record:
        return record(args.record)
    traces = read_traces(TRACES)
    drafts = {
        "good": traces,
        "useless for half": [spoiled(trace) if index % 2 else trace for index, trace in enumerate(traces)],
        "useless": [spoiled(trace) for trace in traces],
        "none": traces,
    }
    loads = (1, 2, 4, 8)
    table = [("machine", "draft beside lookup", *(f"{clients} at once" for clients in loads))]
    for machine in MACHINES:
        for name, own in drafts.items():
            gains = (gain(own, machine, clients, args.max_tokens, lookup_only=name == "none") for clients in loads)
            table.append((machine, name, *(f"{each:.2f}" for each in gains)))
    return print_table(table, left=2)


if __name__ == "__main__":
    main()
