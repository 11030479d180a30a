"""Loads a network's weights by name, checks each shape, and reports the tensors that were never used."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from tokenleap.backends.interface import Floats, Matrix, Role, Vector, Weights
from tokenleap.backends.stored import FLOAT_FORMATS, StoredTensor
from tokenleap.errors import CheckpointError


class Parameters:
    """A checkpoint's tensors under a name prefix. `params / "mlp"` extends the prefix and shares all other state."""

    def __init__(self, tensors: Mapping[str, StoredTensor], weights: Weights, origin: str) -> None:
        self.weights = weights
        self.origin = origin
        self.usage: dict[Matrix, float] = {}  # A one-row pass reads this fraction of each matrix.
        self.tensors = tensors
        # Training finds here, by name, what `matrix` and `vector` returned.
        self.named: dict[str, Matrix | Vector] = {}
        self._unused = set(tensors)
        self._prefix = ""

    def __truediv__(self, name: str | int) -> "Parameters":
        view = object.__new__(Parameters)
        view.__dict__.update(self.__dict__, _prefix=f"{self._prefix}{name}.")
        return view

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        name = self._prefix + name
        if name not in self.tensors:
            raise CheckpointError(
                f"{self.origin} lacks the tensor {name}; it is incomplete, or not what its config says"
            )
        return self.tensors[name].shape

    def take(self, name: str, *shape: int) -> StoredTensor:
        """Marks a tensor as used and returns it unread. It must have this shape, apart from dimensions of size 1."""
        found = self.shape(name)
        name = self._prefix + name
        tensor = self.tensors[name]
        # Quantised blocks run along the last dimension, so such a tensor cannot be reshaped there.
        breaks_blocks = found[-1] != shape[-1] and tensor.format not in (*FLOAT_FORMATS, "I32", "I64")
        if breaks_blocks or [n for n in found if n != 1] != [n for n in shape if n != 1]:
            raise CheckpointError(
                f"{self.origin}: {name} has the shape {list(found)}, but the config implies {list(shape)}"
            )
        self._unused.discard(name)
        return replace(tensor, shape=shape) if len(shape) > 1 else tensor

    @property
    def bytes_per_pass(self) -> int:
        """The bytes of weights that a one-row pass reads."""
        return round(sum(matrix.nbytes * fraction for matrix, fraction in self.usage.items()))

    @property
    def expert_share(self) -> float:
        """The fraction of a pass's rows that one expert gets, or 1 if there are none."""
        return min(filter(None, self.usage.values()), default=1.0)

    def matrix(self, name: str, outputs: int, inputs: int, role: Role = "body") -> Matrix:
        self.named[self._prefix + name] = matrix = self.adopt(self.take(name, outputs, inputs), role)
        return matrix

    def adopt(self, tensor: StoredTensor, role: Role = "body") -> Matrix:
        """Makes a backend matrix of a tensor that `take` returned, or of some of its rows."""
        if not tensor.holds_weights:
            raise CheckpointError(f"{self.origin} has a matrix of type {tensor.format}, which is not supported")
        matrix = self.weights.matrix(tensor, role)
        self.usage[matrix] = 1
        return matrix

    def floats(self, name: str, *shape: int) -> Floats:
        return self.take(name, *shape).read_floats().reshape(shape)

    def vector(self, name: str, *shape: int, plus: float = 0) -> Vector:
        self.named[self._prefix + name] = vector = self.weights.vector(self.floats(name, *shape) + np.float32(plus))
        return vector

    def skip(self, *patterns: str) -> None:
        """Lets the tensors that match these glob patterns stay unused."""
        self._unused -= {name for name in self._unused for p in patterns if fnmatchcase(name, self._prefix + p)}

    def check_all_used(self) -> None:
        if self._unused:
            raise CheckpointError(f"{self.origin} has tensors that are not supported: {_first_few(self._unused)}")


def _first_few(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:4]) + (f" and {len(listed) - 4} more" if len(listed) > 4 else "")
