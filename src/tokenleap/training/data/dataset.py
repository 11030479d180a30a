"""The training text on disk: shards of whole sequences, with the target's states and likeliest choices."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from tokenleap.backends.interface import Floats
from tokenleap.backends.stored import StoredTensor
from tokenleap.checkpoints.safetensors_files import read_safetensors
from tokenleap.files import replacing

TOP_K = 24


class Sample(NamedTuple):
    """Row t of the last three goes with `tokens[t]`. The last token has no states: the target never read it."""

    answer_start: int
    held_out: bool
    tokens: NDArray[np.int32]
    features: NDArray[np.uint16]  # as bfloat16, which keeps the range of outliers
    likeliest: NDArray[np.int32]  # [tokens, TOP_K]: what the target would have chosen here
    shares: NDArray[np.float16]  # their probabilities; zeros where the token was given, not chosen


def to_bfloat16(values: Floats) -> NDArray[np.uint16]:
    return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def bytes_per_token(feature_width: int) -> int:
    return 2 * feature_width + 6 * TOP_K + 4


class _Place(NamedTuple):
    shard: dict[str, StoredTensor]
    start: int
    stop: int
    answer_start: int
    held_out: bool


class Dataset:
    """Only an index is in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: list[_Place] = []
        self._shards: list[dict[str, StoredTensor]] = []
        for path in sorted(folder.glob("data-*.safetensors")):
            self._index(path)

    def __len__(self) -> int:
        return len(self._places)

    @property
    def num_tokens(self) -> int:
        return sum(shard["tokens"].shape[0] for shard in self._shards)

    def numbers(self, *, held_out: bool) -> list[int]:
        return [number for number, place in enumerate(self._places) if place.held_out == held_out]

    def add(self, samples: Sequence[Sample]) -> None:
        tensors = {name: np.concatenate([getattr(s, name) for s in samples]) for name in Sample._fields[2:]}
        tensors["tokens"] = tensors["tokens"][:, None]
        tensors["index"] = np.array([(len(s.tokens), s.answer_start, s.held_out) for s in samples], np.int32)
        path = self._folder / f"data-{len(self._shards):06}.safetensors"
        with replacing(path) as file:
            file.write(safetensors.numpy.save(tensors))
        self._index(path)

    def __getitem__(self, number: int) -> Sample:
        shard, start, stop, answer_start, held_out = self._places[number]
        tokens, features, likeliest, shares = (shard[name].read_rows(start, stop) for name in Sample._fields[2:])
        return Sample(
            answer_start,
            held_out,
            tokens.view(np.int32)[:, 0],
            features.view(np.uint16),
            likeliest.view(np.int32),
            shares.view(np.float16),
        )

    def token_mass(self, vocab_size: int) -> NDArray[np.float64]:
        """How much probability the target gave each token, over all of the text that is trained on."""
        mass = np.zeros(vocab_size)
        for shard, start, stop, _, held_out in self._places:
            if not held_out:
                likeliest, shares = (shard[name].read_rows(start, stop).reshape(-1) for name in Sample._fields[4:])
                np.add.at(mass, likeliest.view(np.int32), shares.view(np.float16).astype(np.float64))
        return mass

    def _index(self, path: Path) -> None:
        shard, start = read_safetensors(path), 0
        for length, answer_start, held_out in shard["index"].read_ints().reshape(-1, 3).tolist():
            self._places.append(_Place(shard, start, start + length, answer_start, bool(held_out)))
            start += length
        self._shards.append(shard)
