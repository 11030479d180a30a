"""The training data on disk: safetensors shards of sequences, with the target's hidden states and top-k tokens."""

import secrets
from collections.abc import Iterable, Sequence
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
# The name in a shard of each array of `Sample`. These names are part of the stored format.
_STORED = {"tokens": "tokens", "features": "features", "top_ids": "likeliest", "top_probs": "shares"}


class Sample(NamedTuple):
    """One sequence. Row t of each array belongs to `tokens[t]`."""

    answer_start: int
    held_out: bool
    tokens: NDArray[np.int32]  # [tokens]
    # [tokens, captured * hidden], as bfloat16. The last token is not run, so it has zeros.
    features: NDArray[np.uint16]
    top_ids: NDArray[np.int32]  # [tokens, TOP_K]. These are the target's top candidates for each position.
    top_probs: NDArray[np.float16]  # [tokens, TOP_K]. A token that was given rather than generated has zeros.


def to_bfloat16(values: Floats) -> NDArray[np.uint16]:
    """Rounds to bfloat16 and returns the bits, since numpy has no such type."""
    return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def bytes_per_token(feature_width: int) -> int:
    return 2 * feature_width + 6 * TOP_K + 4  # The terms are the features, top_ids with top_probs, and the token.


class _Location(NamedTuple):
    shard: dict[str, StoredTensor]
    start: int
    stop: int
    answer_start: int
    held_out: bool


def shard_names(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("data-*.safetensors")]


class Dataset:
    """Samples are read from disk on demand; only their locations are in memory.

    It starts with the shards that `names` lists, or all in the folder. `rank` is this writer's, if there are several.
    """

    def __init__(self, folder: Path, names: Iterable[str] | None = None, rank: int | None = None) -> None:
        self._folder = folder
        # A rank of a killed job may still be writing, so the rank alone would not make a name unique.
        self._writer = "" if rank is None else f"-{rank:04}-{secrets.token_hex(4)}"
        self.names: list[str] = []
        self._locations: list[_Location] = []
        self._shards: list[dict[str, StoredTensor]] = []
        for name in sorted(shard_names(folder) if names is None else names):
            self._index_shard(folder / name)

    def __len__(self) -> int:
        return len(self._locations)

    @property
    def num_tokens(self) -> int:
        return sum(shard["tokens"].shape[0] for shard in self._shards)

    def indices(self, *, held_out: bool) -> list[int]:
        return [index for index, location in enumerate(self._locations) if location.held_out == held_out]

    def add(self, samples: Sequence[Sample]) -> None:
        """Writes a new shard."""
        tensors = {name: np.concatenate([getattr(s, field) for s in samples]) for field, name in _STORED.items()}
        tensors["tokens"] = tensors["tokens"][:, None]
        tensors["index"] = np.array([(len(s.tokens), s.answer_start, s.held_out) for s in samples], np.int32)
        path = self._folder / f"data-{len(self._shards):06}{self._writer}.safetensors"
        with replacing(path) as file:
            file.write(safetensors.numpy.save(tensors))
        self._index_shard(path)

    def __getitem__(self, index: int) -> Sample:
        shard, start, stop, answer_start, held_out = self._locations[index]
        tokens, features, top_ids, top_probs = (shard[name].read_rows(start, stop) for name in _STORED.values())
        return Sample(
            answer_start,
            held_out,
            tokens.view(np.int32)[:, 0],
            features.view(np.uint16),
            top_ids.view(np.int32),
            top_probs.view(np.float16),
        )

    def token_frequencies(self, vocab_size: int) -> NDArray[np.float64]:
        """[vocab_size]: each token's probability under the target, summed over all positions of the training split."""
        frequencies = np.zeros(vocab_size)
        for shard, start, stop, _, held_out in self._locations:
            if not held_out:
                top_ids, top_probs = (
                    shard[_STORED[field]].read_rows(start, stop).reshape(-1) for field in ("top_ids", "top_probs")
                )
                np.add.at(frequencies, top_ids.view(np.int32), top_probs.view(np.float16).astype(np.float64))
        return frequencies

    def _index_shard(self, path: Path) -> None:
        shard, start = read_safetensors(path), 0
        for length, answer_start, held_out in shard["index"].read_ints().reshape(-1, 3).tolist():
            self._locations.append(_Location(shard, start, start + length, answer_start, bool(held_out)))
            start += length
        self._shards.append(shard)
        self.names.append(path.name)
