"""Reads what turns a network into an embedding or reranking model: sentence-transformers' files, or GGUF's keys."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tokenleap.backends.stored import StoredTensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config, read_config, read_text
from tokenleap.checkpoints.hub import snapshot_holding
from tokenleap.checkpoints.safetensors_files import SINGLE, read_safetensors
from tokenleap.errors import CheckpointError

MODULES = "modules.json"
GGUF_RANKING = 4  # A reranker has this `pooling_type`.
_GGUF_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_GGUF_DENSE = ("dense_2", "dense_3", "dense.0", "dense.1")  # The first two names are llama.cpp's, the others ollama's.
# Older files have a flag for each mode. The vectors of several modes are joined in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "Sigmoid": "sigmoid", "GELU": "gelu_erf", "SiLU": "silu"}


class DenseLayer(NamedTuple):
    weight: StoredTensor
    bias: StoredTensor | None = None
    activation: str | None = None


@dataclass(frozen=True)
class EmbeddingSettings:
    pooling: tuple[str, ...] = ()  # It is empty if the files name none.
    pools_prompt: bool = True
    dense: tuple[DenseLayer, ...] = ()  # These layers follow the pooling.
    normalize: bool = False  # A vector gets unit length, and a score goes through a sigmoid.
    dimensions: int | None = None  # Only this many of a vector's first values are kept.
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    answers: tuple[int, ...] = ()  # A language model's score is the first token's logit, less the second's if any.
    template_variables: Mapping[str, Any] = field(default_factory=dict)


class Module(NamedTuple):
    kind: str  # This is a class of sentence-transformers, or the whole name of any other.
    folder: Path


def read_modules(folder: Path) -> list[Module]:
    """The steps in `modules.json`, in order. A model that was not saved by sentence-transformers has none."""
    path = folder / MODULES
    if not path.exists():
        return []
    try:
        entries = [Config(entry, str(path)) for entry in json.loads(read_text(path))]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} should hold a JSON list of objects; download the model again") from None
    modules = []
    for entry in entries:
        kind, place = entry.text("type"), entry.text("path", "")
        if Path(place).name != place or place == "..":
            entry.refuse("path", "expected the name of a folder beside this file")
        is_standard = kind.startswith("sentence_transformers.")
        modules.append(Module(kind.rpartition(".")[2] if is_standard else kind, folder / place))
    return modules


def read_settings(checkpoint: Checkpoint, reranks: bool) -> EmbeddingSettings:
    return _from_gguf(checkpoint, reranks) if checkpoint.is_gguf else _from_folder(checkpoint, reranks)


def _from_gguf(checkpoint: Checkpoint, reranks: bool) -> EmbeddingSettings:
    """The format has no prompts, and only ollama's converter says whether to normalise."""
    if reranks:
        return EmbeddingSettings(normalize=True)
    own, tensors = checkpoint.config.under(f"{checkpoint.architecture}."), checkpoint.tensors
    pooling = own.count("pooling_type", 0, low=0, high=len(_GGUF_POOLING))
    dense = [name for name in _GGUF_DENSE if f"{name}.weight" in tensors]
    return EmbeddingSettings(
        pooling=(_GGUF_POOLING[pooling],) if pooling else (),
        dense=tuple(DenseLayer(tensors[f"{name}.weight"], tensors.get(f"{name}.bias")) for name in dense),
        normalize=own.flag("normalize_embeddings", True),
    )


def _from_folder(checkpoint: Checkpoint, reranks: bool) -> EmbeddingSettings:
    folder = checkpoint.path
    _check_complete(checkpoint)
    model = read_config(folder / "config_sentence_transformers.json", optional=True)
    transformer = read_config(folder / "sentence_bert_config.json", optional=True)
    if not reranks and "message" in transformer.section("modality_config"):
        transformer.refuse("modality_config", "embedding through a chat template is not supported")
    listed = model.section("prompts")
    prompts = {name: listed.text(name) for name in listed.values}
    default = model.text("default_prompt_name", among=prompts) if "default_prompt_name" in model else ""
    settings = EmbeddingSettings(
        normalize=reranks and _has_sigmoid(model, checkpoint.config),
        dimensions=model.count("truncate_dim") if "truncate_dim" in model else None,
        max_tokens=_max_tokens(transformer, checkpoint),
        lower_case=transformer.flag("do_lower_case", False),
        prompts={name: text for name, text in prompts.items() if text},
        default_prompt=prompts.get(default, ""),
        template_variables=transformer.section("processing_kwargs").section("chat_template").values,
    )
    modules = read_modules(folder)
    kinds = " ".join(module.kind for module in modules)
    if reranks:
        is_supported = kinds in ("", "Transformer", "Transformer LogitScore")
    else:
        is_supported = not kinds or kinds.removesuffix(" Normalize").replace(" Dense", "") == "Transformer Pooling"
    if not is_supported:
        raise CheckpointError(
            f"{folder / MODULES} has the steps {kinds.replace(' ', ', '):.200}; supported: Transformer, and then "
            "either LogitScore, or Pooling with any Dense and Normalize"
        )
    for module in modules[1:]:
        settings = _with_module(settings, module)
    return settings


def _check_complete(checkpoint: Checkpoint) -> None:
    """Another program may have fetched only the network, whose vectors alone are not the model's."""
    snapshot = snapshot_holding(checkpoint.path)
    for name in (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"):
        if snapshot and not (checkpoint.path / name).exists() and name in (snapshot.listing() or ()):
            raise CheckpointError(f"the download of {snapshot.repo} lacks {name}; run: tokenleap pull {snapshot.repo}")


def _max_tokens(transformer: Config, checkpoint: Checkpoint) -> int | None:
    if "max_seq_length" in transformer:
        return transformer.count("max_seq_length")
    # A tokenizer with no limit has a huge number here.
    limit = read_config(checkpoint.path / "tokenizer_config.json", optional=True).get("model_max_length")
    limits = [limit, checkpoint.config.get("max_position_embeddings")]
    return min((each for each in limits if type(each) is int and each > 0), default=None)


def _has_sigmoid(model: Config, network: Config) -> bool:
    """Three generations of sentence-transformers each put a reranker's last function somewhere else."""
    places = [
        (model, "activation_fn"),
        (network.section("sentence_transformers"), "activation_fn"),
        (network, "sbert_ce_default_activation_function"),
    ]
    for config, key in places:
        if key in config:
            return _activation(config, key, ("Sigmoid", "Identity")) == "sigmoid"
    return True


def _with_module(settings: EmbeddingSettings, module: Module) -> EmbeddingSettings:
    if module.kind == "Normalize":
        return replace(settings, normalize=True)
    config = read_config(module.folder / "config.json")
    if module.kind == "Pooling":
        return replace(settings, pooling=_pooling(config), pools_prompt=config.flag("include_prompt", True))
    if module.kind == "Dense":
        return replace(settings, dense=(*settings.dense, _dense(module.folder, config)))
    keys = ["true_token_id", "false_token_id"] if "false_token_id" in config else ["true_token_id"]
    return replace(settings, answers=tuple(config.count(key, low=0) for key in keys))


def _pooling(config: Config) -> tuple[str, ...]:
    if "pooling_mode" not in config:
        return tuple(mode for mode, flag in _POOLING_FLAGS.items() if config.flag(flag, False)) or ("mean",)
    given = config.get("pooling_mode")
    modes = [given] if isinstance(given, str) else config.texts("pooling_mode")
    if not modes or not set(modes) <= _POOLING_FLAGS.keys():
        config.refuse("pooling_mode", f"supported: {', '.join(_POOLING_FLAGS)}")
    return tuple(modes)


def _dense(folder: Path, config: Config) -> DenseLayer:
    for key in ("module_input_name", "module_output_name"):
        config.text(key, "sentence_embedding", among=["sentence_embedding"])
    if config.flag("use_residual", False):
        config.refuse("use_residual", "it is not supported")
    tensors = read_safetensors(folder / SINGLE) if (folder / SINGLE).exists() else {}
    if "linear.weight" not in tensors:
        raise CheckpointError(f"{folder} has no {SINGLE} with linear.weight (pickled .bin files are never loaded)")
    activation = _activation(config, "activation_function", _ACTIVATIONS) if "activation_function" in config else "tanh"
    return DenseLayer(tensors["linear.weight"], tensors.get("linear.bias"), activation)


def _activation(config: Config, key: str, among: Collection[str]) -> str | None:
    """The value is the whole name of a class of torch."""
    package, _, name = config.text(key).rpartition(".")
    if not package.startswith("torch.") or name not in among:
        config.refuse(key, f"supported: torch's {', '.join(among)}")
    return _ACTIVATIONS[name]
