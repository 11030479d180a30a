"""The draft networks that the engine serves, with trainable weights, run from many anchors with teacher forcing."""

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
from tokenleap.training.distillation.ops import TrainingContext, TrainingOps

_FROZEN = ("embed_tokens.weight", "lm_head.weight")
_TOKEN_MAPS = ("d2t", "t2d", "draft_token_ids")


class TrainingSequence(NamedTuple):
    """One sequence on the device, and the positions to draft from."""

    tokens: Tensor  # [tokens]
    features: Tensor  # [tokens, captured * hidden]
    anchors: Tensor  # [anchors]

    def after_anchors(self, values: Tensor, depth: int, skip: int = 0) -> Tensor:
        """[anchors, depth, ...]: `values[anchor + skip + d]`, clamped to the last position."""
        steps = torch.arange(skip, skip + depth, device=values.device)
        return values[(self.anchors[:, None] + steps).clamp(max=len(values) - 1)]


class Student:
    """A call returns logits [anchors * num_proposals, draft vocabulary], and a confidence logit per row or None."""

    num_proposals: int  # Each anchor gets this many.
    token_ids: NDArray[np.intp] | None  # Each token of a reduced vocabulary has this id in the target's.
    vocab_matrices: list[TorchMatrix]  # These matrices have a row for each token of the draft's vocabulary.

    def __init__(self, params: Parameters) -> None:
        self.stored = params.tensors
        self.weights = {
            name: own if isinstance(own, Tensor) else own.values
            for name, own in params.named.items()
            if not name.endswith(_FROZEN)
        }
        # Some checkpoints store a norm's weight minus one. The offsets restore that form on saving.
        self._offsets = {
            name: self._stored(name).flatten() - own.cpu() for name, own in self.weights.items() if own.ndim == 1
        }
        for values in self.weights.values():
            values.requires_grad_()

    def __call__(self, ops: TrainingOps, sequences: Sequence[TrainingSequence]) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """The checkpoint's tensors with the trained values, without the token maps."""
        trained = {name: own.detach().cpu() + self._offsets.get(name, 0) for name, own in self.weights.items()}
        return {
            name: trained[name].reshape(stored.shape) if name in trained else self._stored(name)
            for name, stored in self.stored.items()
            if not name.endswith(_TOKEN_MAPS)
        }

    def _stored(self, name: str) -> Tensor:
        stored = self.stored[name]
        return torch.tensor(stored.read_floats().reshape(stored.shape))


class BlockStudent(Student):
    def __init__(
        self, start: Checkpoint, target: Model, device: torch.device, feature_rms: Tensor, fresh: bool
    ) -> None:
        """Features are divided by each channel's RMS to condition training. `tensors` folds that scale into `fc`."""
        checkpoint = BlockCheckpoint(start)
        params = checkpoint.parameters(TorchWeights(device, torch.float32))
        self._backbone, heads = Backbone(checkpoint.config, params), Heads.of(checkpoint.config, params)
        params.weights.finish(start.name)
        self._feature_rms = feature_rms.to(device)
        if not fresh:
            self._backbone.fc.values *= self._feature_rms
        super().__init__(params)
        self._heads = heads = checkpoint.fitted(
            heads, _with_torch_embedding(target, device), TorchWeights(device, torch.float32)
        )
        assert heads.head
        self.num_proposals, self.token_ids = checkpoint.num_proposals, heads.token_ids
        self.vocab_matrices = [
            heads.head,
            *([heads.markov.w2] if heads.markov else []),
            *([heads.selector.successors] if heads.selector else []),
        ]

    def __call__(self, ops: TrainingOps, sequences: Sequence[TrainingSequence]) -> tuple[Tensor, Tensor | None]:
        backbone, heads, size = self._backbone, self._heads, self._backbone.block_size
        context_positions = [
            torch.arange(int(sequence.anchors.max()), device=sequence.anchors.device) for sequence in sequences
        ]
        context = TrainingContext(
            context_positions, [sequence.anchors for sequence in sequences], backbone.sizes.head_dim
        )
        features = torch.cat(
            [sequence.features[: len(own)] for sequence, own in zip(sequences, context_positions, strict=True)]
        )
        backbone.write_kv(ops, context, features / self._feature_rms, torch.cat(context_positions))

        previous = torch.cat([sequence.after_anchors(sequence.tokens, size) for sequence in sequences])
        block = torch.full_like(previous, heads.mask_token)
        block[:, 0] = previous[:, 0]
        positions = torch.cat(context.anchors)[:, None] + torch.arange(size, device=block.device)
        rows = backbone.forward(ops, context, heads.embed(ops, block.flatten()), positions.flatten())
        normed, raw = (x.unflatten(0, (-1, size))[:, heads.first_row :].unbind(1) for x in rows)
        steps, rnn_state = [], None
        for depth in range(self.num_proposals):
            steps.append(
                heads.scores(
                    ops, heads.base_logits(ops, normed[depth]), normed[depth], raw[depth], previous[:, depth], rnn_state
                )
            )
            rnn_state = steps[-1].rnn_state
        confidences = [step.confidence for step in steps if step.confidence is not None]
        confidence = torch.cat(confidences, 1).flatten() if confidences else None
        return torch.stack([step.logits for step in steps], 1).flatten(0, 1), confidence

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        return tensors | {"fc.weight": tensors["fc.weight"] / self._feature_rms.cpu()}


class MtpStudent(Student):
    """Unrolled for `num_proposals` steps, each on the hidden state of the one before, as when it drafts."""

    def __init__(self, start: Checkpoint, target: Model, device: torch.device, num_proposals: int) -> None:
        head, params = wire_head(start, TorchWeights(device, torch.float32))
        assert isinstance(head, MtpHead)
        params.weights.finish(start.name)
        super().__init__(params)
        self.stored = {
            name: stored for name, stored in self.stored.items() if name.startswith("mtp.") or name in params.named
        }
        self._head, self._target, self.num_proposals, self.token_ids = (
            head,
            _with_torch_embedding(target, device).network,
            num_proposals,
            None,
        )
        if head.head_rows is not None:
            rows, head.head_rows = head.head_rows.cpu().numpy(), None
            self.token_ids = np.argsort(rows)[(rows < 0).sum() :]
        self.vocab_matrices = [head.head or self._target.head]

    def __call__(self, ops: TrainingOps, sequences: Sequence[TrainingSequence]) -> tuple[Tensor, Tensor | None]:
        head = self._head
        context_positions = [
            torch.arange(1, int(sequence.anchors.max()), device=sequence.anchors.device) for sequence in sequences
        ]
        context = TrainingContext(context_positions, [sequence.anchors for sequence in sequences], head.cached_dim)
        tokens = torch.cat([sequence.tokens[own] for sequence, own in zip(sequences, context_positions, strict=True)])
        states = torch.cat(
            [sequence.features[own - 1] for sequence, own in zip(sequences, context_positions, strict=True)]
        )
        head.write_kv(ops, context, head.embed(ops, tokens, self._target), states, torch.cat(context_positions))

        previous = torch.cat([sequence.after_anchors(sequence.tokens, self.num_proposals) for sequence in sequences])
        states, steps = torch.cat([sequence.features[sequence.anchors - 1] for sequence in sequences]), []
        for depth in range(self.num_proposals):
            states = head(
                ops,
                context,
                head.embed(ops, previous[:, depth], self._target),
                states,
                torch.cat(context.anchors) + depth,
            )
            steps.append(states)
        return head.logits(ops, torch.stack(steps, 1).flatten(0, 1), self._target), None


def _with_torch_embedding(target: Model, device: torch.device) -> Model:
    """A copy of the target whose embedding and LM head, the only parts that a draft uses, are torch tensors."""
    weights, network = TorchWeights(device, torch.float32), copy.copy(target.network)
    tied = network.head is network.embedding
    network.embedding = weights.matrix(network.embedding.source, "vocabulary")
    network.head = network.embedding if tied else weights.matrix(network.head.source, "vocabulary")
    weights.finish(f"the embedding of {target.name}")
    return replace(target, network=network)
