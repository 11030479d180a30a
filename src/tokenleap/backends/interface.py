"""What networks are written against (`Weights`, `Ops`) and what runs them (`Backend`, `Runtime`)."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.cache import Cache, CacheSpec, Segment
from tokenleap.backends.stored import StoredTensor

Floats: TypeAlias = NDArray[np.float32]

# Each backend has its own types for these, which only its operations look into.
Tensor: TypeAlias = Any  # a value in a pass: floats [rows, width], or integers [rows]
Matrix: TypeAlias = Any  # weights [outputs, inputs], with an attribute `nbytes`
Vector: TypeAlias = Any  # float32 weights of any other kind
Context: TypeAlias = Any  # what the rows of a pass can attend to
Array: TypeAlias = Any  # a result on the device; as in numpy, it has `tolist()`, and `array[list_of_rows]` is a copy

Role: TypeAlias = Literal["body", "vocabulary", "exact"]  # exact: small, and never quantised


@dataclass(frozen=True)
class Precision:
    """How unquantised matrices are held: `q8_0`, `q5_0`, `q4_0` or `none`, for layers and for embedding and head."""

    body: str
    vocabulary: str


class Weights(Protocol):
    """Takes a checkpoint's tensors in. Matrices can be used once `finish` has returned."""

    def matrix(self, tensor: StoredTensor, role: Role) -> Matrix: ...
    def vector(self, values: Floats) -> Vector: ...
    def finish(self, label: str) -> None:
        """Reads the matrices. `label` names them in notes and in the cache."""


class AttentionMask(NamedTuple):
    """What a row attends to. By default: its sequence's committed tokens, its ancestors and itself."""

    window: int = 0  # only so many positions, its own included
    from_anchor: bool = False  # instead, every row sees the last `window` committed positions
    causal: bool = True  # else a row sees all pending nodes, which form a chain; there need be none


@dataclass(frozen=True)
class Experts:
    matrices: Sequence[tuple[Matrix, Matrix, Matrix]]  # gate, up and down
    count: int  # how many a row uses
    normalise: bool  # whether their weights are made to add up to 1
    scales: Vector  # then a factor for each expert
    activation: str


class Ops(Protocol):
    """The operations of a network. A row's result never depends on which other rows share its pass."""

    def embed(self, table: Matrix, ids: Tensor) -> Tensor: ...
    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None) -> Tensor: ...

    def linear_where(self, x: Tensor, weight: Matrix, mask: Tensor) -> Tensor:
        """Each column of `mask` covers an equal run of outputs; where it is -inf, so are they, at little cost."""

    def experts(self, x: Tensor, experts: Experts, preference: Tensor, weight: Tensor) -> Tensor:
        """The gated MLPs that a row prefers most, mixed by `weight`. Both are [rows, experts]."""

    def norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        """RMS norm of each run of `len(weight)` values: the whole row, or each head."""

    def rope_cos_sin(self, positions: Tensor, frequencies: Vector, gain: float) -> Tensor:
        """Cosines, then sines, times `gain`: [rows, 2 * len(frequencies)]."""

    def apply_rope(self, x: Tensor, cos_sin: Tensor, head_dim: int) -> Tensor:
        """Turns dimension i of each head with dimension i + len(frequencies). Further dimensions stay."""

    def write_kv(self, context: Context, layer: int, k: Tensor, v: Tensor) -> None:
        """Adds the rows' keys and values to the context."""

    def attention(
        self,
        context: Context,
        layer: int,
        q: Tensor,
        scale: float,
        mask: AttentionMask,
        cap: float = 0,
        sinks: Vector | None = None,
    ) -> Tensor:
        """Scores become cap * tanh(score / cap). A sink is a further score for each head, with no value."""

    def parent_rows(self, context: Context, x: Tensor) -> Tensor:
        """Each row's parent, or zeros if that is not in this pass."""

    def convolve(self, context: Context, layer: int, x: Tensor, weight: Vector) -> Tensor:
        """Each channel over the row and its nearest ancestors. `weight` is [taps, channels], the row's own tap last."""

    def delta_rule(
        self,
        context: Context,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        tiled: bool,
    ) -> Tensor:
        """For each value head: S = decay * S; S += k (strength * (v - k S)); the result is q S.

        Neighbouring value heads share a key head, or if `tiled` they take the key heads in turn.
        """

    def constant(self, vector: Vector) -> Tensor:
        """As one row."""

    def add(self, a: Tensor, b: Tensor | float) -> Tensor:
        """`b` may be a single row, and may be narrower: then each of its columns covers an equal run of `a`'s."""

    def multiply(self, a: Tensor, b: Tensor | float) -> Tensor:
        """`b` spreads as in `add`."""

    def activate(self, x: Tensor, name: str, times: Tensor | None = None) -> Tensor:
        """silu, gelu (the tanh form), sigmoid or tanh; without `times`, also softplus or softmax."""

    def gather(self, x: Tensor, rows: Tensor) -> Tensor: ...
    def columns(self, x: Tensor, start: int, stop: int) -> Tensor: ...
    def concat(self, parts: Sequence[Tensor]) -> Tensor: ...

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        """The rows of all the parts, in order. The parts are all floats of one width, or all integers."""

    def split(self, x: Tensor, count: int) -> Sequence[Tensor]:
        """The reverse of `stack`: `count` parts with equal numbers of rows."""

    def pick_columns(self, x: Tensor, sources: Vector) -> Tensor:
        """Column i is column sources[i] of `x`, or -inf where that is -1."""

    def keep_top(self, x: Tensor, count: int) -> Tensor:
        """All but each row's largest values become -inf."""

    def choose(self, logits: Tensor, rules: Tensor) -> Tensor:
        """Each row's first token by `Runtime.rank`. `rules` is `Choice.as_ints()` for each row, joined."""


# Called as function(ops, context, **inputs). It must not branch on the values of its inputs.
PassFunction: TypeAlias = Callable[..., Mapping[str, Tensor]]


class Program(Protocol):
    def __call__(self, segments: Sequence[Segment], **inputs: list[int] | Floats | Array) -> Mapping[str, Array]:
        """Runs the pass. The results are valid until this program runs again."""


class SamplingFilter(NamedTuple):
    """Applied in this order. Temperature 0 means no noise and no filters."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float


class SamplingRule(NamedTuple):
    """How one position's token is picked. The noise is a function of `key` and the token id alone."""

    filter: SamplingFilter
    key: int
    adjust: Callable[[Floats], None] | None = None  # changes a copy of the logits first

    def as_ints(self) -> list[int]:
        """The filter and the key as six 32-bit integers."""
        return list(struct.unpack("<6i", struct.pack("<fiffQ", *self.filter, self.key)))


class Runtime(Protocol):
    """One engine's threads and working memory."""

    def compile(self, function: PassFunction) -> Program: ...
    def to_numpy(self, array: Array) -> Floats: ...
    def join(self, arrays: Sequence[Array], axis: int) -> Array: ...

    def new_cache(self, specs: Sequence[CacheSpec], slots: int, max_pending: int | None = None) -> Cache:
        """For `slots` tokens and nodes in all. Layers that hold less than that need to know the most pending nodes."""

    def rank(self, logits: Array, row: int, rule: SamplingRule, count: int) -> list[tuple[int, float]]:
        """The best `count` tokens by tempered logit plus Gumbel noise, each with its share of a softmax over them all.

        The first is an exact sample. The list is empty if the logits are not finite.
        """

    def bandwidth_meter(self) -> Callable[[], float]:
        """A function that measures how many bytes a second the device reads from its memory."""

    def describe(self) -> str: ...


class Backend(Protocol):
    device: str
    prefill_chunk: int  # a good prefill chunk

    def weights(self, precision: Precision) -> Weights: ...
    def runtime(self, threads: int | None) -> Runtime: ...
