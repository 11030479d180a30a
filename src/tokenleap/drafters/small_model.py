"""Drafts with a smaller language model that has the target's vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

from tokenleap.backends.cache import Cache
from tokenleap.drafters.protocol import ROOT, Draft, Drafter, Host, Job, Stage, Stages
from tokenleap.errors import DraftError
from tokenleap.models.loading import Model
from tokenleap.models.runner import Feed, Runner

# Unseen text up to this length rides along in the first pass; more is a backlog, fed beforehand.
_RIDE_ALONG = 8


class SmallModelDraft(Draft):
    def __init__(self, model: Model) -> None:
        self.model = model
        self.name = model.name
        self._fits: WeakSet[Model] = WeakSet()

    def drafter(self, host: Host) -> Drafter:
        if host.target not in self._fits:
            _check_vocabulary(self.model, host.target)
            self._fits.add(host.target)
        return SmallModelDrafter(self.model, host)


@dataclass
class _Growth:
    """One job's progress in this step."""

    job: Job
    cache: Cache
    pending: dict[int, int] = field(default_factory=dict)  # the cache's node for each tree node that has been run
    nodes: list[int] = field(default_factory=list)  # to run next

    @property
    def unseen(self) -> int:
        """The tokens before the anchor that are not in the cache."""
        return 0 if self.pending or not self.nodes else len(self.job.text) - 1 - len(self.cache.tokens)


class SmallModelDrafter(Drafter):
    """Each pass runs the tree's most promising nodes, whoever proposed them, so it checks lookup's guesses at once."""

    name = "model"

    def __init__(self, model: Model, host: Host) -> None:
        self._host = host
        self._runner = Runner(model.network, host.runtime)
        self.relative_cost = model.bytes_per_pass / host.target.bytes_per_pass

    def new_state(self) -> Cache:
        return self._runner.new_cache(self._host.slots, self._host.most_pending)

    def begin(self, state: Cache, prompt: list[int], cached: int) -> None:
        state.reuse(self._known(prompt))

    def propose(self, jobs: Sequence[Job], states: Sequence[Cache]) -> Stages:
        growths = [_Growth(job, cache) for job, cache in zip(jobs, states, strict=True)]
        for job, cache in zip(jobs, states, strict=True):
            if cache.num_pending:
                cache.follow(job.text[len(cache.tokens) : -1])
        while True:
            for growth in growths:
                growth.nodes = growth.job.frontier(growth.pending)
            active = [growth for growth in growths if growth.nodes]
            if not active:
                return
            rows = sum(len(g.nodes) + (g.unseen if g.unseen <= _RIDE_ALONG else 0) for g in active)
            backlog = sum(g.unseen for g in active if g.unseen > _RIDE_ALONG)
            yield Stage([growth.nodes for growth in growths], rows, backlog, repeats=True)
            self._expand(active)

    def _expand(self, growths: Sequence[_Growth]) -> None:
        logits = self._runner.run([self._feed(growth) for growth in growths]).logits
        row = 0
        for growth in growths:
            job = growth.job
            for node in growth.nodes:
                for token, share in self._host.runtime.rank(logits, row, job.choice(node), job.width):
                    job.offer(self.name, node, token, share)
                row += 1

    def _feed(self, growth: _Growth) -> Feed:
        job, cache = growth.job, growth.cache
        if growth.unseen > _RIDE_ALONG:
            while growth.unseen:
                chunk = job.text[len(cache.tokens) :][: min(growth.unseen, self._host.batch)]
                self._runner.run([Feed.chain(cache, self._known(chunk))])
                cache.keep(range(len(chunk)))
        _, tokens, parents, _ = Feed.chain(cache, job.text[-1 - growth.unseen : -1])
        for node in growth.nodes:
            growth.pending[node] = cache.num_pending + len(tokens)
            parents.append(growth.pending[node] - 1 if node == ROOT else growth.pending[job.parents[node]])
            tokens.append(job.tokens[node])
        return Feed(cache, self._known(tokens), parents, len(growth.nodes))

    def _known(self, tokens: list[int]) -> list[int]:
        """The target's embedding may have more spare rows than the draft's."""
        size = self._runner.network.vocab_size
        return [token if token < size else 0 for token in tokens]


def _check_vocabulary(draft: Model, target: Model) -> None:
    """Models of one family may differ in a few added tokens at the end, and in nothing else."""
    ours, theirs = draft.tokenizer.vocabulary, target.tokenizer.vocabulary
    shared = min(len(ours), len(theirs))
    differing = min(((index, token) for token, index in theirs.items() if ours.get(token) != index), default=None)
    if differing and differing[0] < shared:
        detail = f"token {differing[0]} is {draft.tokenizer.core.id_to_token(differing[0])!r}, not {differing[1]!r}"
    elif abs(len(ours) - len(theirs)) > 128:
        detail = f"it has {len(ours):,} tokens, not {len(theirs):,}"
    else:
        return
    raise DraftError(
        f"the vocabulary of {draft.name} differs from {target.name}'s ({detail}); use a draft of its family"
    )
