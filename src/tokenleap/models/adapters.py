"""Fits an adapter to a model, whichever of them is a GGUF file.

A left factor has the rows of the matrix that it changes. So the family's own `standardise` renames, splits and
reorders it as it would that matrix.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.interface import Floats, Matrix, Weights
from tokenleap.backends.stored import StoredTensor
from tokenleap.checkpoints.adapters import MERGE, Adapter, Factors
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.errors import CheckpointError
from tokenleap.models.decoder import Network
from tokenleap.models.families.qwen3_5 import DeltaSizes
from tokenleap.models.families.registry import family_of
from tokenleap.models.layers import Sizes
from tokenleap.models.low_rank import LowRank
from tokenleap.models.parameters import Parameters

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class _Left:
    """The conversion of a left factor. Through it, any rows of that factor lead back to their pair."""

    factors: Factors

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.factors.left.read_rows(start, stop)


@dataclass(frozen=True)
class _Computed:
    digest: str  # The cache of packed weights tells conversions apart by their `repr`.
    values: Callable[[], Floats] = field(repr=False)

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.values()[start:stop]).view(np.uint8)


class FittedAdapter:
    """An adapter in the standard layout. `standard` is `checkpoint` in that layout."""

    def __init__(self, adapter: Adapter, checkpoint: Checkpoint, standard: Checkpoint) -> None:
        self._adapter, self._model, self._standard = adapter, checkpoint, standard
        self._is_same_kind = adapter.files.is_gguf == checkpoint.is_gguf
        lefts = {name: replace(each.left, conversion=_Left(each)) for name, each in adapter.factors.items()}
        self._factors = {
            name: self._with_models_heads(name, replace(left.conversion.factors, left=left))
            for name, left in self._standardised(lefts).items()
            if isinstance(left.conversion, _Left)
        }
        self.whole = self._standardised(adapter.whole)
        if not self._factors and not self.whole:
            raise CheckpointError(f"the adapter {adapter.files.name} changes nothing in a language model")

    def replacing(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The model's tensors, with those in place that the adapter has whole."""
        for name, tensor in self.whole.items():
            own = tensors.get(name) or (tensors.get(_TABLE) or tensors.get(_HEAD) if name in (_TABLE, _HEAD) else None)
            self._check_shape(name, tensor.shape, own)
            if not self._is_same_kind and name not in (_TABLE, _HEAD):  # GGUF stores some norms in another way.
                raise self._misfit(f"it replaces {name}, which needs the model in the adapter's kind of file")
        is_tied = _HEAD not in tensors and _TABLE in tensors
        return {**({_HEAD: tensors[_TABLE]} if is_tied and self._adapter.unties else {}), **tensors, **self.whole}

    def attach(self, network: Network, params: Parameters, weights: Weights) -> None:
        """Adds its factors to the network's updates."""
        matrices: dict[str, Matrix] = params.named | {_TABLE: network.embedding, _HEAD: network.head}
        for name, factors in self._factors.items():
            if not (source := getattr(matrices.get(name), "source", None)) and _is_in_network(name, params):
                raise CheckpointError(
                    f"the adapter {self._adapter.files.name} changes {name}, which is not supported; {MERGE}"
                )
            self._check_shape(name, (factors.left.shape[0], factors.right.shape[1]), source)
            left, right = factors.left, factors.right
            up: Callable[[], Floats]
            if ".embed_tokens" in name:
                down, up, updates = left.read_floats, partial(_transposed, right), network.updates.of_lookups
            else:
                down, up, updates = right.read_floats, left.read_floats, network.updates.of_products
            pair = (_computed(left, down, 1), _computed(left, up, factors.scale))
            update = LowRank(*(weights.matrix(each, "exact") for each in pair))
            updates.setdefault(matrices[name], []).append(update)
            params.usage.update({update.up: 1, update.down: int(updates is network.updates.of_products)})

    def _standardised(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Those of an MTP head, a vision tower and the like are dropped, since they cannot change the text."""
        model, files = self._model, self._adapter.files
        if files.is_gguf and files.architecture not in (
            [model.architecture] if model.is_gguf else family_of(model.config).gguf_architectures.split()
        ):
            raise self._misfit(f"it is for the architecture {files.architecture!r:.80}")
        if self._is_same_kind:  # Some families tell a layer's kind by its vectors.
            vectors = {name: each for name, each in model.tensors.items() if len(each.shape) == 1}
            stand_in = replace(model, tensors=vectors | dict(tensors))
        else:
            stand_in = replace(model, is_gguf=files.is_gguf, config=self._other_kinds_config(), tensors=tensors)
        try:
            standard = family_of(model.config).standardise(stand_in).tensors
        except CheckpointError:
            raise self._misfit("for this family, the model must be in the adapter's kind of file") from None
        own = {tensor.path for tensor in tensors.values()}
        return {name: each for name, each in standard.items() if each.path in own and not name.startswith("mtp.")}

    def _other_kinds_config(self) -> Config:
        """As much of the model's config, in the adapter's kind of file, as arranging tensors takes."""
        config, files = self._standard.config, self._adapter.files
        sizes = Sizes.of(config)
        if not files.is_gguf:
            model_type = family_of(self._model.config).model_types.split()[-1]
            return config.overlaid({"model_type": model_type, "qk_rope_head_dim": sizes.head_dim})
        values = {
            "block_count": sizes.layers,
            "embedding_length": sizes.hidden,
            "attention.head_count": sizes.heads,
            "attention.head_count_kv": sizes.kv_heads,
            "attention.key_length": sizes.head_dim,
        }
        return files.config.overlaid({f"{files.architecture}.{key}": value for key, value in values.items()})

    def _with_models_heads(self, name: str, factors: Factors) -> Factors:
        """A GGUF file of Qwen3.5 has its value heads in another order, which the standard layout keeps."""
        config = self._standard.config
        if self._is_same_kind or not config.flag("tiled_value_heads", False) or ".linear_attn." not in name:
            return factors
        own = config.typed(DeltaSizes)
        heads = np.arange(own.linear_num_value_heads).reshape(own.linear_num_key_heads, -1).T.reshape(-1, 1)
        width = 1 if name.endswith(("in_proj_a.weight", "in_proj_b.weight")) else own.linear_value_head_dim
        order = (heads * width + np.arange(width)).reshape(-1)
        self._check_shape(name, (factors.left.shape[0], factors.right.shape[1]), self._standard.tensors.get(name))
        if name.endswith("out_proj.weight"):
            right = factors.right
            return replace(factors, right=_computed(right, lambda: right.read_floats()[:, order], 1))
        before = factors.left.shape[0] - len(order)  # Queries and keys come before the values.
        return replace(factors, left=factors.left.reordered(np.concatenate([np.arange(before), before + order])))

    def _check_shape(self, name: str, shape: tuple[int, ...], own: StoredTensor | None) -> None:
        if own is None:
            raise self._misfit(f"the model has no {name:.200}")
        if [n for n in shape if n != 1] != [n for n in own.shape if n != 1]:
            cause = f"it has {name} as {list(shape)}, and the model as {list(own.shape)}"
            adds_tokens = name in (_TABLE, _HEAD) and shape[1:] == own.shape[1:]
            raise self._misfit(cause + f"; if it adds tokens, {MERGE}" * adds_tokens)

    def _misfit(self, cause: str) -> CheckpointError:
        files = self._adapter.files
        base = files.config.get("base_model_name_or_path")
        made_for = f", made for {base!s:.200}," if base else ""
        return CheckpointError(f"the adapter {files.name}{made_for} does not fit {self._model.name}: {cause}")


def with_replacements(
    tensors: Mapping[str, StoredTensor], adapters: Sequence[FittedAdapter]
) -> Mapping[str, StoredTensor]:
    """Low-rank changes add up, but only one adapter can replace a tensor."""
    replaced: set[str] = set()
    for adapter in adapters:
        if both := replaced & adapter.whole.keys():
            raise CheckpointError(f"two of the adapters replace {min(both)}; give only one of them")
        replaced |= adapter.whole.keys()
        tensors = adapter.replacing(tensors)
    return tensors


def _is_in_network(name: str, params: Parameters) -> bool:
    """Experts and parts of latent attention are run by operations of their own, under other names."""
    return name in params.tensors or any(part in name for part in (".experts.", ".kv_b_proj."))


def _transposed(tensor: StoredTensor) -> Floats:
    return tensor.read_floats().T


def _computed(like: StoredTensor, read: Callable[[], Floats], scale: float) -> StoredTensor:
    """A float32 matrix that is worked out again whenever it is read, so that no second copy stays in memory."""

    def values() -> Floats:
        return np.ascontiguousarray(read() * np.float32(scale))

    if not np.isfinite(matrix := values()).all():
        raise CheckpointError(f"{like.path} has weights that are not finite; its training may have diverged")
    conversion = _Computed(hashlib.sha256(matrix.data).hexdigest(), values)
    return StoredTensor(like.path, like.offset, matrix.nbytes, "F32", matrix.shape, conversion=conversion)
