"""The served networks with weights that can learn, each run over many anchors with the true tokens fed back."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenleap.backends.pytorch.weights import TorchMatrix, TorchWeights
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.drafters.mtp import wire_head
from tokenleap.models.drafts.block.backbone import Backbone
from tokenleap.models.drafts.block.heads import Heads
from tokenleap.models.drafts.block.network import BlockCheckpoint
from tokenleap.models.drafts.mtp import MtpHead
from tokenleap.models.loading import Model
from tokenleap.models.parameters import Parameters
from tokenleap.training.distillation.ops import Anchored, TrainingOps

_FROZEN = ("embed_tokens.weight", "lm_head.weight")
_TOKEN_MAPS = ("d2t", "t2d", "draft_token_ids")


class Text(NamedTuple):
    """One sequence on the device, and the positions to draft from."""

    tokens: Tensor
    features: Tensor
    anchors: Tensor

    def after_anchors(self, values: Tensor, depth: int, skip: int = 0) -> Tensor:
        """[anchors, depth, ...]: `values` from `skip` past each anchor. The last stands in for any beyond it."""
        steps = torch.arange(skip, skip + depth, device=values.device)
        return values[(self.anchors[:, None] + steps).clamp(max=len(values) - 1)]


class Student:
    """Calling it gives logits over its vocabulary, and perhaps confidence logits, each [anchors * length, ...]."""

    length: int  # proposals from one anchor
    token_ids: NDArray[np.intp] | None  # of a reduced vocabulary
    by_token: list[TorchMatrix]  # the matrices that have a row for each token of its vocabulary

    def __init__(self, params: Parameters) -> None:
        self.stored = params.tensors
        self.weights = {
            name: own if isinstance(own, Tensor) else own.values
            for name, own in params.named.items()
            if not name.endswith(_FROZEN)
        }
        # A stored vector need not be the one in use: some norms are kept as their difference from one.
        self._offsets = {
            name: self._stored(name).flatten() - own.cpu() for name, own in self.weights.items() if own.ndim == 1
        }
        for values in self.weights.values():
            values.requires_grad_()

    def __call__(self, ops: TrainingOps, texts: Sequence[Text]) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """All that its checkpoint should hold now, apart from `token_ids`."""
        learnt = {name: own.detach().cpu() + self._offsets.get(name, 0) for name, own in self.weights.items()}
        return {
            name: learnt[name].reshape(stored.shape) if name in learnt else self._stored(name)
            for name, stored in self.stored.items()
            if not name.endswith(_TOKEN_MAPS)
        }

    def _stored(self, name: str) -> Tensor:
        stored = self.stored[name]
        return torch.tensor(stored.read_floats().reshape(stored.shape))


class BlockStudent(Student):
    def __init__(
        self, start: Checkpoint, target: Model, device: torch.device, feature_sizes: Tensor, fresh: bool
    ) -> None:
        """Features are divided by their channels' usual sizes, to even out the learning; `fc` makes up for it."""
        checkpoint = BlockCheckpoint(start)
        params = checkpoint.parameters(TorchWeights(device, torch.float32))
        self._backbone, heads = Backbone(checkpoint.config, params), Heads.of(checkpoint.config, params)
        params.weights.finish(start.name)
        self._feature_sizes = feature_sizes.to(device)
        if not fresh:
            self._backbone.fc.values *= self._feature_sizes
        super().__init__(params)
        self._heads = heads = checkpoint.fitted(
            heads, _with_tables(target, device), TorchWeights(device, torch.float32)
        )
        assert heads.head
        self.length, self.token_ids = checkpoint.num_proposals, heads.token_ids
        self.by_token = [
            heads.head,
            *([heads.markov.w2] if heads.markov else []),
            *([heads.selector.successors] if heads.selector else []),
        ]

    def __call__(self, ops: TrainingOps, texts: Sequence[Text]) -> tuple[Tensor, Tensor | None]:
        backbone, heads, size = self._backbone, self._heads, self._backbone.block_size
        seen = [torch.arange(int(text.anchors.max()), device=text.anchors.device) for text in texts]
        context = Anchored(seen, [text.anchors for text in texts], backbone.sizes.head_dim)
        features = torch.cat([text.features[: len(own)] for text, own in zip(texts, seen, strict=True)])
        backbone.write_kv(ops, context, features / self._feature_sizes, torch.cat(seen))

        previous = torch.cat([text.after_anchors(text.tokens, size) for text in texts])
        block = torch.full_like(previous, heads.mask_token)
        block[:, 0] = previous[:, 0]
        positions = torch.cat(context.anchors)[:, None] + torch.arange(size, device=block.device)
        rows = backbone.forward(ops, context, heads.embed(ops, block.flatten()), positions.flatten())
        normed, raw = (x.unflatten(0, (-1, size))[:, heads.first_row :].unbind(1) for x in rows)
        steps, memory = [], None
        for depth in range(self.length):
            steps.append(
                heads.scores(
                    ops, heads.base_logits(ops, normed[depth]), normed[depth], raw[depth], previous[:, depth], memory
                )
            )
            memory = steps[-1].rnn_state
        ratings = [step.confidence for step in steps if step.confidence is not None]
        confidence = torch.cat(ratings, 1).flatten() if ratings else None
        return torch.stack([step.logits for step in steps], 1).flatten(0, 1), confidence

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        return tensors | {"fc.weight": tensors["fc.weight"] / self._feature_sizes.cpu()}


class MtpStudent(Student):
    """It is trained over several steps on its own output, as it is used."""

    def __init__(self, start: Checkpoint, target: Model, device: torch.device, length: int) -> None:
        head, params = wire_head(start, TorchWeights(device, torch.float32))
        assert isinstance(head, MtpHead)
        params.weights.finish(start.name)
        super().__init__(params)
        self.stored = {
            name: stored for name, stored in self.stored.items() if name.startswith("mtp.") or name in params.named
        }
        self._head, self._target, self.length, self.token_ids = head, _with_tables(target, device).network, length, None
        if head.head_rows is not None:
            rows, head.head_rows = head.head_rows.cpu().numpy(), None
            self.token_ids = np.argsort(rows)[(rows < 0).sum() :]
        self.by_token = [head.head or self._target.head]

    def __call__(self, ops: TrainingOps, texts: Sequence[Text]) -> tuple[Tensor, Tensor | None]:
        head = self._head
        seen = [torch.arange(1, int(text.anchors.max()), device=text.anchors.device) for text in texts]
        context = Anchored(seen, [text.anchors for text in texts], head.sizes.head_dim)
        tokens = torch.cat([text.tokens[own] for text, own in zip(texts, seen, strict=True)])
        states = torch.cat([text.features[own - 1] for text, own in zip(texts, seen, strict=True)])
        head.write_kv(ops, context, head.embed(ops, tokens, self._target), states, torch.cat(seen))

        previous = torch.cat([text.after_anchors(text.tokens, self.length) for text in texts])
        states, steps = torch.cat([text.features[text.anchors - 1] for text in texts]), []
        for depth in range(self.length):
            states = head(
                ops,
                context,
                head.embed(ops, previous[:, depth], self._target),
                states,
                torch.cat(context.anchors) + depth,
            )
            steps.append(states)
        return head.logits(ops, torch.stack(steps, 1).flatten(0, 1), self._target), None


def _with_tables(target: Model, device: torch.device) -> Model:
    """The target with its embedding and head in torch, which is all of it that a draft uses."""
    weights, network = TorchWeights(device, torch.float32), copy.copy(target.network)
    tied = network.head is network.embedding
    network.embedding = weights.matrix(network.embedding.source, "vocabulary")
    network.head = network.embedding if tied else weights.matrix(network.head.source, "vocabulary")
    weights.finish(f"the embedding of {target.name}")
    return replace(target, network=network)
