"""Runs a network's forward passes. One pass takes rows from any number of sequences."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenleap.backends.cache import Cache, CacheLayout
from tokenleap.backends.interface import Array, Context, Ops, PassFunction, Program, Runtime, Tensor
from tokenleap.models.decoder import Network, NetworkInput

# Hidden states are named by their index in what `Network.forward` returns. This is the last, after the final norm.
NORMED = -1


class SequenceInput(NamedTuple):
    """One sequence's rows in a pass. They stay pending in its cache until `Cache.keep` commits or drops them."""

    cache: Cache
    tokens: list[int]
    parents: list[int]  # A parent is an index among all the cache's pending nodes, or -1 for the last committed token.
    num_logits: int  # This many of the last rows need logits.

    @classmethod
    def chain(cls, cache: Cache, tokens: list[int], num_logits: int = 0) -> "SequenceInput":
        """Tokens that follow each other, after the cache's last pending node or else its committed tokens."""
        last = cache.num_pending - 1
        return cls(cache, tokens, list(range(last, last + len(tokens))), num_logits)


class PassOutput(NamedTuple):
    """The arrays are valid until the runner's next pass. Rows follow the order of the `SequenceInput`s."""

    logits: Array  # [sum of num_logits, vocab_size]
    states: dict[int, Array]  # Each captured hidden state is [rows, hidden].


def forward_pass(network: Network, capture: Sequence[int] = ()) -> PassFunction:
    def forward(ops: Ops, context: Context, tokens: Tensor, positions: Tensor, wanted: Tensor) -> dict[str, Tensor]:
        states = network.forward(ops, context, NetworkInput(tokens, positions))
        states.append(network.norm(ops, states[-1]))
        logits = network.logits(ops, ops.gather(states[NORMED], wanted))
        return {"logits": logits} | {str(index): states[index] for index in capture}

    return forward


class ModelRunner:
    """Compiles a network's pass for a runtime. `capture` lists the hidden states to return beside the logits."""

    def __init__(self, network: Network, runtime: Runtime, capture: Sequence[int] = ()) -> None:
        self.network = network
        self.runtime = runtime
        self._capture = sorted(set(capture))
        self._program = runtime.compile(forward_pass(network, capture))

    def new_cache(self, slots: int, max_pending: int | None = None) -> Cache:
        """A cache for `slots` tokens in all, of which up to `max_pending` may be pending at once."""
        return CacheLayout(self.runtime, self.network.cache_specs, slots, max_pending).new_cache()

    def run(self, sequences: Sequence[SequenceInput]) -> PassOutput:
        """Runs one pass, which adds each sequence's rows to its cache as pending nodes."""
        out = run_sequences(self._program, sequences)
        return PassOutput(out["logits"], {index: out[str(index)] for index in self._capture})


def run_sequences(program: Program, sequences: Sequence[SequenceInput], **others: Array) -> Mapping[str, Array]:
    """Joins the sequences' rows and runs `program` on them. If it fails, all their pending nodes are dropped.

    The program's inputs are `tokens` [rows], `positions` [rows], `wanted` (the indices of the rows that need logits),
    and `others`.
    """
    segments, tokens, positions, wanted = [], [], [], []
    try:
        for sequence in sequences:
            segment, new_positions = sequence.cache.extend(sequence.tokens, sequence.parents)
            segments.append(segment)
            tokens += sequence.tokens
            positions += new_positions
            wanted += list(range(len(tokens) - sequence.num_logits, len(tokens)))
        return program(segments, tokens=tokens, positions=positions, wanted=wanted, **others)
    except BaseException:
        for sequence in sequences:  # The new nodes may not have been written.
            sequence.cache.keep([])
        raise
