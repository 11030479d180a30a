"""`Ops` for training: drafts from many anchors of each sequence in one differentiable pass, with no KV cache."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from tokenleap.backends.interface import AttentionMask, Context
from tokenleap.backends.pytorch.context import PassContext
from tokenleap.backends.pytorch.ops import TorchOps, attention
from tokenleap.backends.pytorch.weights import TorchMatrix


@dataclass
class TrainingContext:
    """Takes the place of the KV cache in a training pass.

    A layer's first `write_kv` holds the context rows of all sequences. Later ones hold the drafted rows: a whole
    block per anchor, or one row per anchor for each MTP step. A drafted row attends to the context before its anchor
    and to the rows of the same anchor.
    """

    positions: list[Tensor]  # Each sequence's context rows have these positions.
    anchors: list[Tensor]  # Each sequence's anchors have these positions.
    head_dim: int
    # Each layer has the K and V of each write, as [2, rows, width].
    kv: dict[int, list[Tensor]] = field(default_factory=dict)

    @property
    def num_anchors(self) -> int:
        return sum(map(len, self.anchors))


class TrainingOps(TorchOps):
    def __init__(self, sampled_rows: dict[TorchMatrix, Tensor], *, training: bool) -> None:
        """`sampled_rows` maps each vocabulary-sized matrix to the rows that the sampled softmax uses."""
        super().__init__(PassContext([]))
        self._sampled = {matrix: matrix.values[rows] for matrix, rows in sampled_rows.items()}
        self._training = training

    def linear(self, x: Tensor, weight: TorchMatrix, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, self._sampled.get(weight, weight.values), bias).float()

    def linear_where(self, x: Tensor, weight: TorchMatrix, mask: Tensor) -> Tensor:
        return self.linear(x, weight) if self._training else super().linear_where(x, weight, mask)

    def keep_top(self, x: Tensor, count: int) -> Tensor:
        """Keeps every token while training, since a dropped one would get no gradient."""
        return x if self._training else super().keep_top(x, count)

    def write_kv(self, context: Context, layer: int, k: Tensor, v: Tensor) -> None:
        context.kv.setdefault(layer, []).append(torch.stack([k, v]))

    def parent_rows(self, context: Context, x: Tensor) -> Tensor:
        return functional.pad(x.unflatten(0, (context.num_anchors, -1)), (0, 0, 1, -1)).flatten(0, 1)

    def attention(
        self,
        context: Context,
        layer: int,
        q: Tensor,
        scale: float,
        mask: AttentionMask,
        cap: float = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        context_kv, *steps = context.kv[layer]
        # [2, anchors, depth, width]
        own = torch.cat([step.unflatten(1, (context.num_anchors, -1)) for step in steps], 2)
        counts, num_queries = [len(anchors) for anchors in context.anchors], len(q) // context.num_anchors
        pieces = zip(
            q.split([count * num_queries for count in counts]),
            context_kv.split([len(positions) for positions in context.positions], 1),
            own.split(counts, 1),
            context.positions,
            context.anchors,
            strict=True,
        )
        outs = []
        for rows, prefix_kv, drafted, positions, anchors in pieces:
            kv = torch.cat([prefix_kv, drafted.flatten(1, 2)], 1).unflatten(2, (-1, context.head_dim)).transpose(1, 2)
            outs.append(
                attention(rows, kv, _visibility(mask, positions, anchors, own.shape[2], num_queries), scale, cap, sinks)
            )
        return torch.cat(outs)


def _visibility(mask: AttentionMask, positions: Tensor, anchors: Tensor, depth: int, num_queries: int) -> Tensor:
    """[anchors * num_queries, context + anchors * depth]: what the last `num_queries` rows of each anchor see."""
    depths = torch.arange(depth, device=anchors.device)
    anchor = anchors.repeat_interleave(num_queries)[:, None]
    own = anchor + depths[-num_queries:].repeat(len(anchors))[:, None]
    drafted = (anchors[:, None] + depths).flatten()
    same_anchor = anchor == anchors.repeat_interleave(depth)
    visible = torch.cat([positions < anchor, same_anchor & (drafted <= own) if mask.causal else same_anchor], 1)
    if not mask.window:
        return visible
    return visible & (torch.cat([positions, drafted]) >= (anchor if mask.from_anchor else own + 1) - mask.window)
