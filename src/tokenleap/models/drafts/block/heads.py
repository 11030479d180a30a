"""What turns a block's rows into proposals: the output head, and the small heads that look at the token before."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.interface import Matrix, Ops, Tensor, Vector
from tokenleap.checkpoints.config import Config
from tokenleap.errors import CheckpointError
from tokenleap.models.layers import Linear, scaled, soft_cap
from tokenleap.models.parameters import Parameters


class Markov:
    """DSpark's correction to a row's logits, from the token chosen before it.

    With e = w1[that token] and h the row's hidden state, the correction is z @ w2.T, where z [rank] is:

        vanilla  e
        gated    sigmoid(gate([h, e])) * e
        rnn      tanh(o), with g, c, o = joint([s, e, h]); the state s becomes sigmoid(g) * s + sigmoid(-g) * tanh(c)
    """

    def __init__(self, params: Parameters, hidden: int) -> None:
        self.num_inputs, self.rank = params.shape("markov_w1.weight")[0], params.shape("markov_w1.weight")[-1]
        self.num_outputs = params.shape("markov_w2.weight")[0]
        self.w1 = params.matrix("markov_w1.weight", self.num_inputs, self.rank, "vocabulary")
        self.w2 = params.matrix("markov_w2.weight", self.num_outputs, self.rank, "vocabulary")
        params.usage[self.w1] = 0
        self.gate = (
            Linear(params / "gate_proj", self.rank, hidden + self.rank) if "gate_proj.weight" in params else None
        )
        recurrent = "joint_proj.weight" in params
        self.joint = Linear(params / "joint_proj", 3 * self.rank, 2 * self.rank + hidden) if recurrent else None
        self.kind = "rnn" if self.joint else "gated" if self.gate else "vanilla"

    def __call__(
        self, ops: Ops, normed: Tensor, previous: Tensor, rnn_state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The correction [rows, outputs], and the next RNN state. `previous` is e, [rows, rank]."""
        if self.gate:
            previous = ops.activate(self.gate(ops, ops.concat([normed, previous])), "sigmoid", previous)
        elif self.joint:
            rnn_state = ops.multiply(previous, 0.0) if rnn_state is None else rnn_state
            joint = self.joint(ops, ops.concat([rnn_state, previous, normed]))
            keep, candidate, out = (ops.columns(joint, i * self.rank, (i + 1) * self.rank) for i in range(3))
            update = ops.activate(ops.multiply(keep, -1.0), "sigmoid", ops.activate(candidate, "tanh"))
            rnn_state, previous = ops.add(ops.activate(keep, "sigmoid", rnn_state), update), ops.activate(out, "tanh")
        return ops.linear(previous, self.w2), rnn_state


class Selector:
    """DFlash2's rescoring of a row's `top_k` tokens, given the token chosen before it. All others get -inf.

    logit[t] += (predecessors[previous token] * projection(hidden state)) . successors[t]
    """

    def __init__(self, config: Config, params: Parameters, hidden: int) -> None:
        self.top_k = config.count("selector_top_k")
        shape = params.shape("predecessor_codebook.weight")
        self.num_tokens, rank = shape[0], shape[-1]
        self.predecessors = params.matrix("predecessor_codebook.weight", self.num_tokens, rank, "vocabulary")
        self.successors = params.matrix("successor_codebook.weight", self.num_tokens, rank, "vocabulary")
        params.usage[self.predecessors] = params.usage[self.successors] = 0
        self.projection = Linear(params / "hidden_projection", rank, hidden)

    def __call__(self, ops: Ops, logits: Tensor, normed: Tensor, previous_ids: Tensor) -> Tensor:
        query = ops.multiply(ops.embed(self.predecessors, previous_ids), self.projection(ops, normed))
        best = ops.keep_top(logits, self.top_k)
        return ops.add(best, ops.linear_where(query, self.successors, best))


class Confidence(NamedTuple):
    """DSpark's linear head for the chance that a row's best token is accepted."""

    weight: Matrix
    bias: Vector | None
    with_markov: bool  # The input also has the Markov embedding of the token before.
    before_norm: bool  # The head reads the hidden state before the final norm.


class Scores(NamedTuple):
    """What the heads give for the token after each of `previous_ids`."""

    logits: Tensor  # [rows, the draft's vocabulary]
    confidence: Tensor | None  # [rows, 1]. The values are logits.
    rnn_state: Tensor | None  # [rows, rank]


@dataclass(frozen=True)
class Heads:
    """The embedding and the head are None where they are the target's, until `fitted` has filled them in."""

    mask_token: int
    first_row: int  # A block's rows make proposals from this one on.
    embedding: Matrix | None
    embedding_scale: float
    head: Matrix | None
    logit_scale: float
    logit_cap: float
    token_ids: NDArray[np.intp] | None  # Each token of a reduced vocabulary has this id in the target's.
    markov: Markov | None
    selector: Selector | None
    confidence: Confidence | None
    columns: Vector | None = None  # This is the inverse of `token_ids`, with -1 for the tokens that it lacks.

    @classmethod
    def of(cls, config: Config, params: Parameters) -> "Heads":
        hidden = config.count("hidden_size")

        def table(name: str) -> Matrix | None:
            return params.matrix(name, params.shape(name)[0], hidden, "vocabulary") if name in params else None

        embedding = table("embed_tokens.weight")
        if embedding:
            params.usage[embedding] = 0
        markov = None
        if config.count("markov_rank", 0, low=0) or "markov_head.markov_w1.weight" in params:
            markov = Markov(params / "markov_head", hidden)
            config.text("markov_head_type", markov.kind, among=[markov.kind])
        selects = "selector_top_k" in config or "candidate_selector.hidden_projection.weight" in params
        first_row = 0 if config.flag("sample_from_anchor", False) else 1
        config.count("block_size", 16, low=1 + first_row)
        return cls(
            config.count("mask_token_id", low=0),
            first_row,
            embedding,
            config.number("input_embedding_scale", 1.0),
            table("lm_head.weight"),
            config.number("output_multiplier", 1.0),
            config.number("final_logit_softcapping", 0.0),
            _token_ids(params),
            markov,
            Selector(config, params / "candidate_selector", hidden) if selects else None,
            _confidence(config, params / "confidence_head.proj", hidden, markov),
        )

    @property
    def sequential(self) -> bool:
        """Whether a row's logits depend on the token chosen before it."""
        return bool(self.markov or self.selector)

    @property
    def recurrent(self) -> bool:
        """Whether they also depend on the tokens before that one, through an RNN state."""
        return bool(self.markov and self.markov.joint)

    def without_markov(self) -> "Heads":
        needs_it = self.confidence and self.confidence.with_markov
        return replace(self, markov=None, confidence=None if needs_it else self.confidence)

    def embed(self, ops: Ops, tokens: Tensor) -> Tensor:
        return scaled(ops, ops.embed(self.embedding, tokens), self.embedding_scale)

    def base_logits(self, ops: Ops, normed: Tensor) -> Tensor:
        """[rows, the draft's vocabulary], before the corrections that depend on the previous token."""
        return soft_cap(ops, scaled(ops, ops.linear(normed, self.head), self.logit_scale), self.logit_cap)

    def scores(
        self, ops: Ops, logits: Tensor, normed: Tensor, raw: Tensor, previous_ids: Tensor, rnn_state: Tensor | None
    ) -> Scores:
        """`logits` are `base_logits(normed)`, and `raw` is `normed` before the final norm."""
        previous = confidence = None
        if self.markov:
            previous = ops.embed(self.markov.w1, previous_ids)
            correction, rnn_state = self.markov(ops, normed, previous, rnn_state)
            logits = ops.add(logits, correction)
        if self.selector:
            logits = self.selector(ops, logits, normed, previous_ids)
        if head := self.confidence:
            state = raw if head.before_norm else normed
            confidence = ops.linear(
                ops.concat([state, previous]) if head.with_markov else state, head.weight, head.bias
            )
        return Scores(logits, confidence, rnn_state)

    def by_target_id(self, ops: Ops, logits: Tensor) -> Tensor:
        return logits if self.columns is None else ops.pick_columns(logits, self.columns)


def _token_ids(params: Parameters) -> NDArray[np.intp] | None:
    name = next((name for name in ("d2t", "draft_token_ids") if name in params), None)
    if name is None:
        return None
    values = params.take(name, params.shape(name)[-1]).read_ints()
    return (values + np.arange(len(values)) * (name == "d2t")).astype(np.intp)


def _confidence(config: Config, params: Parameters, hidden: int, markov: Markov | None) -> Confidence | None:
    if "weight" not in params:
        return None
    width = params.shape("weight")[-1]
    if width not in (hidden, hidden + markov.rank if markov else hidden):
        raise CheckpointError(
            f"{params.origin}: the confidence head takes {width} inputs, not the hidden size with or without the rank"
        )
    bias = params.vector("bias", 1) if "bias" in params else None
    return Confidence(
        params.matrix("weight", 1, width, "exact"),
        bias,
        width > hidden,
        config.flag("confidence_head_before_norm", False),
    )
