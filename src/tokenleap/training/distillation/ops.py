"""`Ops` for training: a text's context, and the rows drafted from many anchors in it, in one differentiable pass."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from tokenleap.backends.interface import AttentionMask, Context
from tokenleap.backends.pytorch.context import PassContext
from tokenleap.backends.pytorch.ops import TorchOps, attention
from tokenleap.backends.pytorch.weights import TorchMatrix


@dataclass
class Anchored:
    """The context of a training pass. It is first given each sequence's context rows, then the anchors' own rows.

    An anchor's rows see the context before it, and each other. They come at once, or a step at a time.
    """

    positions: list[Tensor]  # of each sequence's context rows
    anchors: list[Tensor]  # each sequence's, as positions
    head_dim: int
    held: dict[int, list[Tensor]] = field(default_factory=dict)  # by layer: keys and values, [2, rows, width]

    @property
    def num_anchors(self) -> int:
        return sum(map(len, self.anchors))


class TrainingOps(TorchOps):
    def __init__(self, narrowed: dict[TorchMatrix, Tensor], *, learning: bool) -> None:
        """`narrowed` gives the only rows to use of the matrices that have one for each token."""
        super().__init__(PassContext([]))
        self._narrowed = {matrix: matrix.values[rows] for matrix, rows in narrowed.items()}
        self._learning = learning

    def linear(self, x: Tensor, weight: TorchMatrix, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, self._narrowed.get(weight, weight.values), bias).float()

    def linear_where(self, x: Tensor, weight: TorchMatrix, mask: Tensor) -> Tensor:
        return self.linear(x, weight) if self._learning else super().linear_where(x, weight, mask)

    def keep_top(self, x: Tensor, count: int) -> Tensor:
        """A token that was cut off could not be learnt."""
        return x if self._learning else super().keep_top(x, count)

    def write_kv(self, context: Context, layer: int, k: Tensor, v: Tensor) -> None:
        context.held.setdefault(layer, []).append(torch.stack([k, v]))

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
        shared, *steps = context.held[layer]
        own = torch.cat(
            [step.unflatten(1, (context.num_anchors, -1)) for step in steps], 2
        )  # [2, anchors, depth, width]
        counts, asking = [len(anchors) for anchors in context.anchors], len(q) // context.num_anchors
        pieces = zip(
            q.split([count * asking for count in counts]),
            shared.split([len(positions) for positions in context.positions], 1),
            own.split(counts, 1),
            context.positions,
            context.anchors,
            strict=True,
        )
        outs = []
        for rows, before, drafted, positions, anchors in pieces:
            held = torch.cat([before, drafted.flatten(1, 2)], 1).unflatten(2, (-1, context.head_dim)).transpose(1, 2)
            outs.append(attention(rows, held, _mask(mask, positions, anchors, own.shape[2], asking), scale, cap, sinks))
        return torch.cat(outs)


def _mask(mask: AttentionMask, positions: Tensor, anchors: Tensor, depth: int, asking: int) -> Tensor:
    """For the last `asking` of each anchor's `depth` rows, over the context and then all the anchors' rows."""
    depths = torch.arange(depth, device=anchors.device)
    anchor = anchors.repeat_interleave(asking)[:, None]
    own = anchor + depths[-asking:].repeat(len(anchors))[:, None]
    drafted = (anchors[:, None] + depths).flatten()
    related = anchor == anchors.repeat_interleave(depth)
    visible = torch.cat([positions < anchor, related & (drafted <= own) if mask.causal else related], 1)
    if not mask.window:
        return visible
    return visible & (torch.cat([positions, drafted]) >= (anchor if mask.from_anchor else own + 1) - mask.window)
