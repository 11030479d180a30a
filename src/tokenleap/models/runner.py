"""Runs a network's passes over any number of sequences."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenleap.backends.cache import Cache
from tokenleap.backends.interface import Array, Context, Ops, Runtime, Tensor
from tokenleap.models.registry import Network


class Feed(NamedTuple):
    """One sequence's rows, which become pending nodes of its cache."""

    cache: Cache
    tokens: list[int]
    parents: list[int]  # among all the cache's pending nodes
    num_logits: int  # how many of the last rows need logits

    @classmethod
    def chain(cls, cache: Cache, tokens: list[int], num_logits: int = 0) -> "Feed":
        last = cache.num_pending - 1
        return cls(cache, tokens, list(range(last, last + len(tokens))), num_logits)


class Pass(NamedTuple):
    """Valid until the runner's next pass. Rows follow the order of the feeds."""

    logits: Array  # for the rows that asked
    states: dict[int, Array]  # for all rows, by index into what `Network.forward` returns


class Runner:
    def __init__(self, network: Network, runtime: Runtime, capture: Sequence[int] = ()) -> None:
        self.network = network
        self.runtime = runtime
        self._capture = sorted(set(capture))

        def one_pass(
            ops: Ops, context: Context, tokens: Tensor, positions: Tensor, wanted: Tensor
        ) -> dict[str, Tensor]:
            states = network.forward(ops, context, tokens, positions)
            logits = network.logits(ops, network.norm(ops, ops.gather(states[-1], wanted)))
            return {"logits": logits} | {str(index): states[index] for index in capture}

        self._program = runtime.compile(one_pass)

    def new_cache(self, slots: int, most_pending: int | None = None) -> Cache:
        return self.runtime.new_cache(self.network.cache_specs, slots)

    def run(self, feeds: Sequence[Feed]) -> Pass:
        segments, tokens, positions, wanted = [], [], [], []
        for feed in feeds:
            segment, own_positions = feed.cache.extend(feed.tokens, feed.parents)
            segments.append(segment)
            tokens += feed.tokens
            positions += own_positions
            wanted += list(range(len(tokens) - feed.num_logits, len(tokens)))
        try:
            out = self._program(segments, tokens=tokens, positions=positions, wanted=wanted)
        except BaseException:
            for feed in feeds:  # the new nodes may not have been written
                feed.cache.keep([])
            raise
        return Pass(out["logits"], {index: out[str(index)] for index in self._capture})
