"""What a student learns from, and how it is judged: the target's distributions, and tokens a pass on held-out text."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenleap.training.data.dataset import Sample
from tokenleap.training.distillation.ops import TrainingOps
from tokenleap.training.distillation.students import Student, Text

_ANCHORS = 64  # from each sequence of a step
_TEACHER_TEMPERATURE = 0.7  # acceptance is mostly a matter of the likeliest token
_DECAY = 4.0  # a proposal that lies this much deeper counts e times less
_SAMPLED_TOKENS = 768
_ALWAYS_TOKENS = 1024
_NEGLIGIBLE = 0.004


class Objective:
    def __init__(self, student: Student, mass: np.ndarray, device: torch.device) -> None:
        """`mass` is how common each of the target's tokens is."""
        self._student, self._device = student, device
        self._ids = ids = torch.arange(len(mass)) if student.token_ids is None else torch.tensor(student.token_ids)
        self._column = torch.full((len(mass),), -1).index_copy(0, ids, torch.arange(len(ids))).to(device)
        self._common = torch.tensor(mass[ids.numpy()]).argsort(descending=True)[:_ALWAYS_TOKENS].to(device)

    def loss(self, samples: Sequence[Sample], rng: random.Random) -> Tensor:
        length, texts, teacher = self._student.length, [], []
        for sample in samples:
            usable = [p for p in np.flatnonzero(sample.shares[1:, 0]).tolist() if p > 0]
            texts.append(text := self._text(sample, sorted(rng.sample(usable, min(_ANCHORS, len(usable))))))
            shares = functional.pad(self._tensor(sample.shares).float(), (0, 0, 0, 1))  # nothing to learn past the end
            teacher.append(
                [
                    text.after_anchors(x, length, 1).flatten(0, 1)
                    for x in (self._tensor(sample.likeliest).long(), shares)
                ]
            )
        tokens, shares = (torch.cat(column) for column in zip(*teacher, strict=True))
        wanted = functional.normalize(shares ** (1 / _TEACHER_TEMPERATURE), 1)
        columns = self._column[tokens]
        wanted = wanted * ((columns >= 0) & (wanted > _NEGLIGIBLE))

        rows, weights, index = self._sample_vocabulary(columns[wanted > 0])
        logits, confidence = self._student(
            TrainingOps(dict.fromkeys(self._student.by_token, rows), learning=True), texts
        )
        logprobs = logits.gather(1, index[columns]) - (logits + weights).logsumexp(1, keepdim=True)
        losses = -(wanted * logprobs).sum(1)
        if confidence is not None:
            overlap = torch.minimum(wanted, logprobs.detach().exp()).sum(1)
            losses = losses + functional.binary_cross_entropy_with_logits(confidence, overlap, reduction="none")
        by_depth = torch.exp(-torch.arange(length, device=self._device) / _DECAY)
        counted = by_depth.repeat(len(losses) // length) * (shares[:, 0] > 0)
        return (losses * counted).sum() / counted.sum()

    @torch.no_grad()
    def tokens_per_pass(self, samples: Sequence[Sample]) -> float:
        """With a chain of all the student's proposals. The text is greedy, so to agree with it is to be accepted."""
        length, tokens, passes = self._student.length, 0, 0
        for sample in samples:
            text = self._text(sample, list(range(sample.answer_start, len(sample.tokens) - 1)))
            logits, _ = self._student(TrainingOps({}, learning=False), [text])
            right = (
                self._ids[logits.argmax(1).cpu()].view(-1, length) == text.after_anchors(text.tokens, length, 1).cpu()
            )
            runs, anchor = right.cumprod(1).sum(1).tolist(), 0
            while anchor < len(runs):
                anchor, passes = anchor + runs[anchor] + 1, passes + 1
            tokens += len(runs)
        return tokens / max(passes, 1)

    def _sample_vocabulary(self, needed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The head would be most of the work, so the softmax is over needed and common tokens and a sample of others.

        Returns their rows, the logarithm of how many tokens each stands for, and each row's place among them.
        """
        certain = torch.zeros(len(self._ids), dtype=torch.bool, device=self._device)
        certain[needed] = certain[self._common] = True
        rest = (~certain).nonzero()[:, 0]
        sampled = rest[torch.randperm(len(rest))[:_SAMPLED_TOKENS]]
        rows = torch.cat([certain.nonzero()[:, 0], sampled])
        weights = ~certain[rows] * float(np.log(max(len(rest), 1) / max(len(sampled), 1)))
        index = torch.zeros(len(self._ids), dtype=torch.long, device=self._device)
        return rows, weights, index.index_copy(0, rows, torch.arange(len(rows), device=self._device))

    def _text(self, sample: Sample, anchors: list[int]) -> Text:
        return Text(
            self._tensor(sample.tokens).long(),
            features_of(sample).to(self._device),
            torch.tensor(anchors, device=self._device),
        )

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def features_of(sample: Sample) -> Tensor:
    return torch.from_numpy(sample.features).view(torch.bfloat16).float()
