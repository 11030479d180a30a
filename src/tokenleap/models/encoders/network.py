"""What the loader and the engine need of an encoder's network."""

from typing import NamedTuple, Protocol

from tokenleap.backends.interface import EncoderOps, Tensor
from tokenleap.models.layers import Sizes


class Texts(NamedTuple):
    """A pass's input. The rows are whole texts, one after another."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    types: Tensor  # [rows]. In BERT, the second text of a pair has the type 1.
    lengths: Tensor  # [texts]
    wanted: Tensor | None = None  # If given, only these rows' results are needed.


class EncoderNetwork(Protocol):
    sizes: Sizes
    vocab_size: int
    max_tokens: int
    num_types: int

    def forward(self, ops: EncoderOps, texts: Texts) -> Tensor:
        """The last hidden states of all the rows, or of the wanted ones: [rows, hidden]."""
