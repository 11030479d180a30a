"""What networks are written against (`Weights`, `Ops`) and what runs them (`Backend`, `Runtime`)."""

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
Array: TypeAlias = Any  # a result on the device; like numpy's, `array[list_of_rows]` is a copy

Role: TypeAlias = Literal["body", "vocabulary"]


@dataclass(frozen=True)
class Precision:
    """How unquantised matrices are held: `q8_0`, `q4_0` or `none`, for the layers and for the embedding and head."""

    body: str
    vocabulary: str


class Weights(Protocol):
    """Takes a checkpoint's tensors in. Matrices can be used once `finish` has returned."""

    def matrix(self, tensor: StoredTensor, role: Role) -> Matrix: ...
    def vector(self, values: Floats) -> Vector: ...
    def finish(self, label: str) -> None:
        """Reads the matrices. `label` names them in notes and in the cache."""


class Ops(Protocol):
    """The operations of a network. A row's result never depends on which other rows share its pass."""

    def embed(self, table: Matrix, ids: Tensor) -> Tensor: ...
    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None) -> Tensor: ...
    def gated_mlp(self, x: Tensor, gate: Matrix, up: Matrix, down: Matrix) -> Tensor: ...
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...
    def gather(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        """RMS norm of each run of `len(weight)` values: the whole row, or each head."""

    def angles(self, positions: Tensor, frequencies: Vector, gain: float) -> Tensor:
        """Cosines, then sines, times `gain`: [rows, 2 * len(frequencies)]."""

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        """Turns dimension i of each head with dimension i + len(frequencies). Further dimensions stay."""

    def remember(self, context: Context, layer: int, k: Tensor, v: Tensor) -> None:
        """Adds the rows' keys and values to the context."""

    def attend(self, context: Context, layer: int, q: Tensor, scale: float) -> Tensor:
        """Each row attends to its sequence's committed tokens, its ancestors and itself."""


# Called as function(ops, context, **inputs). It must not branch on the values of its inputs.
PassFunction: TypeAlias = Callable[..., Mapping[str, Tensor]]


class Program(Protocol):
    def __call__(self, segments: Sequence[Segment], **inputs: list[int] | Array) -> Mapping[str, Array]:
        """Runs the pass. The results are valid until this program runs again."""


class Filter(NamedTuple):
    """Applied in this order. Temperature 0 means no noise and no filters."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float


class Choice(NamedTuple):
    """How one position's token is picked. The noise is a function of `key` and the token id alone."""

    filter: Filter
    key: int
    adjust: Callable[[Floats], None] | None = None  # changes a copy of the logits first


class Runtime(Protocol):
    """One engine's threads and working memory."""

    def compile(self, function: PassFunction) -> Program: ...
    def new_cache(self, specs: Sequence[CacheSpec], slots: int) -> Cache: ...
    def to_numpy(self, array: Array) -> Floats: ...

    def rank(self, logits: Array, row: int, choice: Choice, count: int) -> list[tuple[int, float]]:
        """The best `count` tokens by tempered logit plus Gumbel noise, each with its share of a softmax over them all.

        The first is an exact sample. The list is empty if the logits are not finite.
        """

    def bandwidth_meter(self) -> Callable[[], float]:
        """A function that measures how many bytes a second the device reads from its memory."""

    def describe(self) -> str: ...


class Backend(Protocol):
    device: str

    def weights(self, precision: Precision) -> Weights: ...
    def runtime(self, threads: int | None) -> Runtime: ...
