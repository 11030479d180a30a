"""Hands a network its weights by name, checking each shape, and notices those that nobody asked for."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from tokenleap.backends.interface import Floats, Matrix, Role, Vector, Weights
from tokenleap.backends.stored import FLOAT_FORMATS, StoredTensor
from tokenleap.errors import CheckpointError


class Parameters:
    """A view of a checkpoint's tensors under a prefix. `params / "mlp"` goes one level down."""

    def __init__(self, tensors: Mapping[str, StoredTensor], weights: Weights, origin: str) -> None:
        self.weights = weights
        self.origin = origin
        self.usage: dict[Matrix, float] = {}  # the share of each matrix that a one-row pass reads
        self.tensors = tensors
        self.named: dict[str, Matrix | Vector] = {}  # those that were handed over whole, for training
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
        """Dimensions of size 1 do not count."""
        found = self.shape(name)
        name = self._prefix + name
        tensor = self.tensors[name]
        uneven = found[-1] != shape[-1] and tensor.format not in (*FLOAT_FORMATS, "I32", "I64")
        if uneven or [n for n in found if n != 1] != [n for n in shape if n != 1]:
            raise CheckpointError(
                f"{self.origin}: {name} has the shape {list(found)}, but the config implies {list(shape)}"
            )
        self._unused.discard(name)
        return replace(tensor, shape=shape) if len(shape) > 1 else tensor

    @property
    def bytes_per_pass(self) -> int:
        return round(sum(matrix.nbytes * share for matrix, share in self.usage.items()))

    def matrix(self, name: str, outputs: int, inputs: int, role: Role = "body") -> Matrix:
        self.named[self._prefix + name] = matrix = self.adopt(self.take(name, outputs, inputs), role)
        return matrix

    def adopt(self, tensor: StoredTensor, role: Role = "body") -> Matrix:
        """For a part of a tensor that has been taken."""
        if tensor.format not in FLOAT_FORMATS and tensor.shape[-1] % 32:  # so it is no type of block either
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
        """Declares that the tensors that match these shell patterns play no part."""
        self._unused -= {name for name in self._unused for p in patterns if fnmatchcase(name, self._prefix + p)}

    def check_all_used(self) -> None:
        if self._unused:
            raise CheckpointError(f"{self.origin} has tensors that are not supported: {_some(self._unused)}")


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:4]) + (f" and {len(listed) - 4} more" if len(listed) > 4 else "")
