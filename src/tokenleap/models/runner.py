"""Runs a network's passes over any number of sequences."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenleap.backends.cache import Cache
from tokenleap.backends.interface import Array, Context, Floats, Ops, Program, Runtime, Tensor
from tokenleap.models.decoder import Network

NORMED = -1  # names the last state after the final norm, where an index into what `Network.forward` returns is wanted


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
            ops: Ops, context: Context, tokens: Tensor, positions: Tensor, wanted: Tensor, mask: Tensor | None = None
        ) -> dict[str, Tensor]:
            states = network.forward(ops, context, tokens, positions)
            states.append(network.norm(ops, states[-1]))
            logits = network.logits(ops, ops.gather(states[NORMED], wanted), mask)
            return {"logits": logits} | {str(index): states[index] for index in capture}

        self._program = runtime.compile(one_pass)

    def new_cache(self, slots: int, most_pending: int | None = None) -> Cache:
        return self.runtime.new_cache(self.network.cache_specs, slots, most_pending)

    def run(self, feeds: Sequence[Feed], **mask: Floats) -> Pass:
        """A runner is given a `mask` for the head always or never."""
        out = run_feeds(self._program, feeds, **mask)
        return Pass(out["logits"], {index: out[str(index)] for index in self._capture})


def run_feeds(program: Program, feeds: Sequence[Feed], **others: Array) -> Mapping[str, Array]:
    """Calls a program that takes `tokens`, `positions` and the rows `wanted`."""
    segments, tokens, positions, wanted = [], [], [], []
    for feed in feeds:
        segment, own_positions = feed.cache.extend(feed.tokens, feed.parents)
        segments.append(segment)
        tokens += feed.tokens
        positions += own_positions
        wanted += list(range(len(tokens) - feed.num_logits, len(tokens)))
    try:
        return program(segments, tokens=tokens, positions=positions, wanted=wanted, **others)
    except BaseException:
        for feed in feeds:  # the new nodes may not have been written
            feed.cache.keep([])
        raise
