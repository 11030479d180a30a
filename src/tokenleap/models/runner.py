"""Runs a network's passes over any number of sequences."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenleap.backends.cache import Cache
from tokenleap.backends.interface import Array, Context, Floats, Ops, Program, Runtime, Tensor
from tokenleap.models.decoder import Network

NORMED = -1  # names the last state after the final norm, where an index into what `Network.forward` returns is wanted


class SequenceInput(NamedTuple):
    """One sequence's rows, which become pending nodes of its cache."""

    cache: Cache
    tokens: list[int]
    parents: list[int]  # among all the cache's pending nodes
    num_logits: int  # how many of the last rows need logits

    @classmethod
    def chain(cls, cache: Cache, tokens: list[int], num_logits: int = 0) -> "SequenceInput":
        last = cache.num_pending - 1
        return cls(cache, tokens, list(range(last, last + len(tokens))), num_logits)


class PassOutput(NamedTuple):
    """Valid until the runner's next pass. Rows follow the order of the feeds."""

    logits: Array  # for the rows that asked
    states: dict[int, Array]  # for all rows, by index into what `Network.forward` returns


class ModelRunner:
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

    def new_cache(self, slots: int, max_pending: int | None = None) -> Cache:
        return self.runtime.new_cache(self.network.cache_specs, slots, max_pending)

    def run(self, sequences: Sequence[SequenceInput], **mask: Floats) -> PassOutput:
        """A runner is given a `mask` for the head always or never."""
        out = run_sequences(self._program, sequences, **mask)
        return PassOutput(out["logits"], {index: out[str(index)] for index in self._capture})


def run_sequences(program: Program, sequences: Sequence[SequenceInput], **others: Array) -> Mapping[str, Array]:
    """Calls a program that takes `tokens`, `positions` and the rows `wanted`."""
    segments, tokens, positions, wanted = [], [], [], []
    for sequence in sequences:
        segment, own_positions = sequence.cache.extend(sequence.tokens, sequence.parents)
        segments.append(segment)
        tokens += sequence.tokens
        positions += own_positions
        wanted += list(range(len(tokens) - sequence.num_logits, len(tokens)))
    try:
        return program(segments, tokens=tokens, positions=positions, wanted=wanted, **others)
    except BaseException:
        for sequence in sequences:  # the new nodes may not have been written
            sequence.cache.keep([])
        raise
