"""The distillation loss, and the held-out metric: tokens per pass."""

import random
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenleap.training.data.dataset import Sample
from tokenleap.training.distillation.ops import TrainingOps
from tokenleap.training.distillation.students import Student, TrainingSequence

_ANCHORS_PER_SEQUENCE = 64
_TEACHER_TEMPERATURE = 0.7  # The teacher is sharpened, since acceptance depends mostly on the top token.
_DEPTH_DECAY = 4.0  # The loss at depth d is weighted by exp(-d / _DEPTH_DECAY).
_SAMPLED_TOKENS = 768
_COMMON_TOKENS = 1024
_MIN_TEACHER_PROB = 0.004


class Objective:
    def __init__(self, student: Student, frequencies: np.ndarray, device: torch.device) -> None:
        """`frequencies` is [target vocabulary]: how common each token is."""
        self._student, self._device = student, device
        self._ids = ids = (
            torch.arange(len(frequencies)) if student.token_ids is None else torch.tensor(student.token_ids)
        )
        self._column = torch.full((len(frequencies),), -1).index_copy(0, ids, torch.arange(len(ids))).to(device)
        self._common = torch.tensor(frequencies[ids.numpy()]).argsort(descending=True)[:_COMMON_TOKENS].to(device)

    def loss(self, samples: Sequence[Sample], rng: random.Random) -> tuple[Tensor, Tensor]:
        """The depth-weighted sum, and the sum of the weights, over proposals from random anchors, of

            -sum(p * log q) + BCE(confidence, sum(min(p, q)))

        where p is the target's sharpened top-k distribution and q the draft's.
        """
        num_proposals, sequences, teacher = self._student.num_proposals, [], []
        for sample in samples:
            usable = [p for p in np.flatnonzero(sample.top_probs[1:, 0]).tolist() if p > 0]
            sequence = self._sequence(sample, sorted(rng.sample(usable, min(_ANCHORS_PER_SEQUENCE, len(usable)))))
            sequences.append(sequence)
            top_ids = self._tensor(sample.top_ids).long()
            # A row of zeros keeps positions past the end out of the loss.
            top_probs = functional.pad(self._tensor(sample.top_probs).float(), (0, 0, 0, 1))
            teacher.append([sequence.after_anchors(x, num_proposals, 1).flatten(0, 1) for x in (top_ids, top_probs)])
        # Both are [anchors * num_proposals, TOP_K].
        tokens, top_probs = (torch.cat(column) for column in zip(*teacher, strict=True))
        teacher_probs = functional.normalize(top_probs ** (1 / _TEACHER_TEMPERATURE), 1)
        columns = self._column[tokens]
        teacher_probs = teacher_probs * ((columns >= 0) & (teacher_probs > _MIN_TEACHER_PROB))

        rows, log_weights, index = self._sample_vocabulary(columns[teacher_probs > 0])
        logits, confidence = self._student(
            TrainingOps(dict.fromkeys(self._student.vocab_matrices, rows), training=True), sequences
        )
        logprobs = logits.gather(1, index[columns]) - (logits + log_weights).logsumexp(1, keepdim=True)
        losses = -(teacher_probs * logprobs).sum(1)
        if confidence is not None:
            overlap = torch.minimum(teacher_probs, logprobs.detach().exp()).sum(1)
            losses = losses + functional.binary_cross_entropy_with_logits(confidence, overlap, reduction="none")
        by_depth = torch.exp(-torch.arange(num_proposals, device=self._device) / _DEPTH_DECAY)
        loss_weights = by_depth.repeat(len(losses) // num_proposals) * (top_probs[:, 0] > 0)
        return (losses * loss_weights).sum(), loss_weights.sum()

    @torch.no_grad()
    def draft_logits(self, sample: Sample) -> Tensor:
        """[anchors, num_proposals, draft vocabulary], for each answer token but the last as the anchor."""
        sequence = self._sequence(sample, list(range(sample.answer_start, len(sample.tokens) - 1)))
        logits, _ = self._student(TrainingOps({}, training=False), [sequence])
        return torch.unflatten(logits, 0, (-1, self._student.num_proposals)).cpu()

    def tokens_and_passes(self, samples: Sequence[Sample]) -> tuple[int, int]:
        """Simulates decoding with full chains. The samples are greedy, so a proposal that matches is accepted."""
        tokens = passes = 0
        for sample in samples:
            answer, anchor = sample.tokens[sample.answer_start :].tolist(), 0
            chains = self._ids[self.draft_logits(sample).argmax(2)].tolist()
            while anchor < len(chains):
                pairs = zip(chains[anchor], answer[anchor + 1 :], strict=False)
                accepted = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
                anchor, passes = anchor + accepted + 1, passes + 1
            tokens += len(chains)
        return tokens, passes

    def _sample_vocabulary(self, needed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Chooses the tokens of a sampled softmax: those in `needed`, the common ones, and a sample of the rest.

        A full LM head would dominate the step's time. Returns their rows in the head [chosen], the log of how many
        tokens each stands for [chosen], and each head row's index among the chosen [draft vocabulary].
        """
        included = torch.zeros(len(self._ids), dtype=torch.bool, device=self._device)
        included[needed] = included[self._common] = True
        rest = (~included).nonzero()[:, 0]
        sampled = rest[torch.randperm(len(rest))[:_SAMPLED_TOKENS]]
        rows = torch.cat([included.nonzero()[:, 0], sampled])
        log_weights = ~included[rows] * float(np.log(max(len(rest), 1) / max(len(sampled), 1)))
        index = torch.zeros(len(self._ids), dtype=torch.long, device=self._device)
        return rows, log_weights, index.index_copy(0, rows, torch.arange(len(rows), device=self._device))

    def _sequence(self, sample: Sample, anchors: list[int]) -> TrainingSequence:
        return TrainingSequence(
            self._tensor(sample.tokens).long(),
            float_features(sample).to(self._device),
            torch.tensor(anchors, device=self._device),
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def float_features(sample: Sample) -> Tensor:
    return torch.from_numpy(sample.features).view(torch.bfloat16).float()
