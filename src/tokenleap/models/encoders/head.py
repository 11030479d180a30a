"""The dense layers that follow pooling: a projection of the vector, or the way from it to a reranker's score."""

from collections.abc import Callable, Sequence

import numpy as np

from tokenleap.backends.interface import Ops, Tensor, Weights
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.embedding_settings import DenseLayer
from tokenleap.errors import CheckpointError
from tokenleap.models.parameters import Parameters


class Head:
    """[texts, width] -> [texts, dimensions]. It runs once for each text, so its weights are never quantised."""

    def __init__(self, layers: Sequence[DenseLayer], width: int, weights: Weights, origin: str, scores: bool) -> None:
        self.layers = []
        for weight, bias, activation in layers:
            params = Parameters({"head.weight": weight} | ({"head.bias": bias} if bias else {}), weights, origin)
            matrix = params.matrix("head.weight", weight.num_rows, width, "exact")
            width = weight.num_rows
            self.layers.append((matrix, params.vector("head.bias", width) if bias else None, activation))
        self.subtracts = scores and width == 2  # The two values are the logits of "yes" and "no".
        self.dimensions = 1 if scores else width
        self.nbytes: int = sum(matrix.nbytes for matrix, _, _ in self.layers)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        for weight, bias, activation in self.layers:
            x = ops.linear(x, weight, bias)
            x = ops.activate(x, activation) if activation else x
        return ops.add(ops.columns(x, 0, 1), ops.multiply(ops.columns(x, 1, 2), -1.0)) if self.subtracts else x


def bert_scorer(standard: Checkpoint) -> list[DenseLayer]:
    tensors = standard.tensors
    if "classifier.weight" not in tensors:
        raise CheckpointError(f"{standard.path} has no classifier, so it cannot rerank")
    _check_one_label(standard)
    if "pooler.dense.weight" not in tensors:
        remedy = "; llama.cpp's converter drops it from BERT, so use the safetensors" * standard.is_gguf
        raise CheckpointError(f"{standard.path} lacks its pooler, without which the scores are wrong{remedy}")
    return [
        DenseLayer(tensors["pooler.dense.weight"], tensors.get("pooler.dense.bias"), "tanh"),
        DenseLayer(tensors["classifier.weight"], tensors.get("classifier.bias")),
    ]


def decoder_scorer(standard: Checkpoint, answers: Callable[[], Sequence[int]]) -> list[DenseLayer]:
    """A classifier of its own, or else the rows of the LM head for the tokens that `answers` gives."""
    tensors = standard.tensors
    if classifier := tensors.get("classifier.weight"):
        if not (standard.is_gguf and classifier.num_rows == 2):  # The converter has copied the answers' rows.
            _check_one_label(standard)
        return [DenseLayer(classifier)]
    head = tensors.get("lm_head.weight") or tensors["model.embed_tokens.weight"]
    tokens = answers()
    if max(tokens) >= head.num_rows:
        raise CheckpointError(f"{standard.path} scores by the token {max(tokens)}, but has only {head.num_rows}")
    return [DenseLayer(head.reordered(np.array(tokens)))]


def _check_one_label(standard: Checkpoint) -> None:
    if (labels := standard.tensors["classifier.weight"].num_rows) != 1:
        raise CheckpointError(f"{standard.path} sorts texts into {labels} classes, and a reranker gives one score")
