"""What drafters share that run a network once for each level of the tree."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenleap.backends.cache import Cache
from tokenleap.backends.interface import Array
from tokenleap.drafters.protocol import ROOT, Drafter, Host, Job, Stage, Stages
from tokenleap.errors import DraftError
from tokenleap.models.runner import Feed

# Unseen text up to this length rides along in the first pass; more is a backlog, fed beforehand.
_RIDE_ALONG = 8


@dataclass
class Growth:
    """One job's progress in this step."""

    job: Job
    state: Any
    unseen: int  # tokens before the anchor that the network has yet to be fed
    pending: dict[int, int] = field(default_factory=dict)  # the cache's node for each tree node that has been run
    outputs: dict[int, Array] = field(default_factory=dict)  # what a node's row leaves for its children's rows
    nodes: list[int] = field(default_factory=list)  # to run next

    def feed(self, cache: Cache) -> Feed:
        """The unseen text and the next nodes, which then count as run."""
        job = self.job
        _, tokens, parents, _ = Feed.chain(cache, job.text[-1 - self.unseen : -1])
        for node in self.nodes:
            self.pending[node] = cache.num_pending + len(tokens)
            parents.append(self.pending[node] - 1 if node == ROOT else self.pending[job.parents[node]])
            tokens.append(job.tokens[node])
        self.unseen = 0
        return Feed(cache, tokens, parents, len(self.nodes))


def rows_of(growths: Sequence[Growth]) -> list[tuple[Growth, int]]:
    """The node behind each row of a pass's logits."""
    return [(growth, node) for growth in growths for node in growth.nodes]


class StepwiseDrafter(Drafter):
    """Each pass runs the tree's most promising nodes, whoever proposed them, so it checks lookup's guesses at once."""

    needs_parents = False  # if so, a node cannot run in the same pass as its parent

    def __init__(self, host: Host) -> None:
        self.host = host

    def settle(self, job: Job, state: Any) -> int:
        """Resolves what the last step left pending. Returns how many tokens before the anchor are unseen."""
        raise NotImplementedError

    def catch_up(self, state: Any, tokens: list[int]) -> None:
        """Feeds and commits the next unseen tokens."""
        raise NotImplementedError

    def run(self, growths: Sequence[Growth]) -> Array:
        """The logits after each growth's `nodes`."""
        raise NotImplementedError

    def propose(self, jobs: Sequence[Job], states: Sequence[Any]) -> Stages:
        growths = [Growth(job, state, self.settle(job, state)) for job, state in zip(jobs, states, strict=True)]
        while True:
            for growth in growths:
                growth.nodes = growth.job.frontier(growth.pending)
                if self.needs_parents:
                    growth.nodes = [n for n in growth.nodes if n == ROOT or growth.job.parents[n] in growth.pending]
            active = [growth for growth in growths if growth.nodes]
            if not active:
                return
            behind = [growth for growth in active if growth.unseen > _RIDE_ALONG]
            backlog = sum(growth.unseen for growth in behind)
            rows = sum(len(growth.nodes) + growth.unseen for growth in active) - backlog
            yield Stage([growth.nodes for growth in growths], rows, backlog, repeats=True)
            for growth in behind:
                while chunk := growth.job.text[-1 - growth.unseen : -1][: self.host.batch]:
                    self.catch_up(growth.state, chunk)
                    growth.unseen -= len(chunk)
            self._offer(active, self.run(active))

    def _offer(self, growths: Sequence[Growth], logits: Array) -> None:
        for row, (growth, node) in enumerate(rows_of(growths)):
            job, choice = growth.job, growth.job.choice(node)
            best = self.host.runtime.rank(logits, row, choice, job.width)
            if not best and not choice.adjust:  # a grammar may rule out all of a reduced vocabulary
                raise DraftError("its logits are not finite; its weights may be damaged, or made for another model")
            for token, share in best:
                job.offer(self.name, node, token, share)
