"""Tells chat models from embedding and reranking ones, without reading weights."""

from pathlib import Path
from typing import Literal, TypeAlias

from tokenleap.checkpoints.checkpoint import Checkpoint, local_name
from tokenleap.checkpoints.config import Config, read_config
from tokenleap.checkpoints.embedding_settings import GGUF_RANKING, read_modules
from tokenleap.checkpoints.model_names import own_names, words_of
from tokenleap.errors import CheckpointError

Kind: TypeAlias = Literal["chat", "embedding", "reranking"]

# These are values of `model_type` and of GGUF's `general.architecture`. No model that has one can chat.
BERTS = ("bert", "roberta", "xlm-roberta", "nomic_bert", "nomic-bert")
_ONLY_ENCODERS = (*BERTS, "gemma-embedding")


class NotForChatError(CheckpointError):
    """The model embeds or reranks."""


def kind_of(checkpoint: Checkpoint) -> Kind:
    """The checkpoint needs no tensors, but a folder's small files must be there. It may still be unsupported."""
    config = checkpoint.config
    architecture = config.get("general.architecture" if checkpoint.is_gguf else "model_type")
    if checkpoint.is_gguf:
        pooling = config.get(f"{architecture}.pooling_type")
        embeds, classifies = pooling in (1, 2, 3), pooling == GGUF_RANKING or "cls.output.weight" in checkpoint.tensors
    else:
        modules = [module.kind for module in read_modules(checkpoint.path)]
        if "Pooling" in modules:
            saved = read_config(checkpoint.path / "config_sentence_transformers.json", optional=True)
            return "reranking" if saved.get("model_type") == "CrossEncoder" else "embedding"
        embeds = bool(modules or config.get("use_bidirectional_attention") is True)
        classifies = "LogitScore" in modules or "ForSequenceClassification" in str(config.get("architectures"))
    # Qwen's first release of its reranker has a chat model's files, so only the name tells.
    words = "".join(map(words_of, own_names(checkpoint))) if architecture == "qwen3" else ""
    if classifies or "qwen3 reranker " in words:
        return "reranking"
    return "embedding" if embeds or architecture in _ONLY_ENCODERS or "qwen3 embedding " in words else "chat"


def from_config(config: Config) -> Checkpoint:
    """A stand-in with no tensors, for a model whose weights may not be downloaded yet."""
    is_gguf, path = "general.architecture" in config, Path(config.origin)
    path = path if is_gguf else path.parent
    return Checkpoint(path, local_name(path), is_gguf, config, {})


def check_chats(checkpoint: Checkpoint) -> None:
    if (kind := kind_of(checkpoint)) == "chat":
        return
    what, route = ("an embedding", "embeddings") if kind == "embedding" else ("a reranking", "rerank")
    raise NotForChatError(
        f"{checkpoint.name} is {what} model, which writes no text; use tokenleap serve and its route /v1/{route}, "
        "or tokenleap.Embedder in Python"
    )
