"""Drafts a block at a time, with DFlash, DFlash2 or DSpark."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from tokenleap.backends.blocks import BlockTable
from tokenleap.backends.cache import Cache
from tokenleap.backends.interface import Array, Backend, Precision
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.drafters.block_tree import TreeGrower
from tokenleap.drafters.protocol import ROOT, Draft, Drafter, DrafterContext, DraftPass, DraftPasses, DraftTree
from tokenleap.drafters.remote import RemoteBackbone
from tokenleap.models.drafts.block.backbone import Backbone
from tokenleap.models.drafts.block.context import BackboneOutput, ContextRunner
from tokenleap.models.drafts.block.heads import Heads
from tokenleap.models.drafts.block.network import BlockCheckpoint
from tokenleap.models.loading import Model, unread_weights
from tokenleap.prefix_cache.keys import TextKeys


class BackboneRunner(Protocol):
    """Where a backbone runs, and keeps the context of each sequence."""

    def new_context(self) -> Any: ...
    def tables(self, context: Any) -> list[BlockTable]: ...
    def release(self, context: Any) -> None: ...

    def begin(self, context: Any, length: int) -> None:
        """The tables have been given the first `length` positions."""

    def serves(self, context: Any) -> bool:
        """Whether `run` can take this context now."""

    def add(self, context: Any, features: Array) -> None:
        """Appends the target's captured states, [rows, captured layers * hidden], to the context."""

    def run(self, contexts: Sequence[Any], embeddings: Array) -> BackboneOutput:
        """`embeddings` is [contexts * block_size, hidden]: for each context, its anchor and then masks."""


class LocalBackbone(ContextRunner):
    def tables(self, context: Cache) -> list[BlockTable]:
        return context.tables

    def begin(self, context: Cache, length: int) -> None:
        context.move_to([0] * length)

    def release(self, context: Cache) -> None:
        context.release()

    def serves(self, context: Cache) -> bool:
        return True


class BlockDraft(Draft):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, quant: str, *, remote: bool = False) -> None:
        """With `remote`, the backbone's weights are read only if an engine turns out to need them here."""
        self.checkpoint = BlockCheckpoint(checkpoint)
        self.name, self.device, self.quant = checkpoint.name, backend.device, quant
        self._new_weights = partial(backend.weights, Precision(quant, quant))
        self._heads = self.checkpoint.load_heads(self._new_weights())
        self._backbone: Backbone | None = None if remote else self.checkpoint.load_backbone(self._new_weights())
        self._fitted: WeakKeyDictionary[Model, Heads] = WeakKeyDictionary()
        self._loading = threading.Lock()

    def drafter(self, ctx: DrafterContext) -> Drafter:
        checkpoint, target = self.checkpoint, ctx.target
        capture = checkpoint.captured_states(target)
        with self._loading:
            if target not in self._fitted:
                self._fitted[target] = checkpoint.fitted(self._heads, target, self._new_weights())
            if not ctx.draft_device and not self._backbone:
                self._backbone = checkpoint.load_backbone(self._new_weights())
        backbone: BackboneRunner
        if ctx.draft_device:
            backbone = RemoteBackbone(checkpoint, self.quant, ctx.draft_device, ctx)
        else:
            assert self._backbone
            backbone = LocalBackbone(self._backbone, ctx.runtime, ctx.prefill_chunk, ctx.caches.budget)
        return BlockDrafter(checkpoint, self._fitted[target], backbone, capture, ctx)


@dataclass(eq=False)
class _State:
    context: Any
    backlog: list[Array] = field(default_factory=list)  # The context still lacks these features of committed rows.


class BlockDrafter(Drafter):
    trained_for_target = True

    def __init__(
        self,
        checkpoint: BlockCheckpoint,
        heads: Heads,
        backbone: BackboneRunner,
        capture: list[int],
        ctx: DrafterContext,
    ) -> None:
        self.name, self.capture = checkpoint.method, capture
        self._backbone, self._ctx = backbone, ctx
        self._block_size, self._num_proposals = checkpoint.outline.block_size, checkpoint.num_proposals
        self._masks = [heads.mask_token] * (self._block_size - 1)
        self._embed = ctx.runtime.compile(lambda ops, context, tokens: {"rows": heads.embed(ops, tokens)})
        self._grower = TreeGrower(heads, self._block_size, ctx)
        self.relative_cost = _relative_size(checkpoint, heads, ctx.target)

    def new_state(self) -> _State:
        return _State(self._backbone.new_context())

    def tables(self, state: _State) -> list[BlockTable]:
        return self._backbone.tables(state.context)

    def begin(self, state: _State, prompt: list[int], cached: int, keys: TextKeys) -> None:
        self._backbone.begin(state.context, cached)

    def flush(self, state: _State, tokens: list[int]) -> None:
        self._catch_up(state)

    def release(self, state: _State) -> None:
        self._backbone.release(state.context)

    def commit(self, state: _State, captured: Mapping[int, Array], rows: list[int]) -> None:
        state.backlog.append(self._ctx.runtime.join([captured[index][rows] for index in self.capture], 1))
        # While the scheduler skips this drafter, rows are added a chunk at a time, so its weights are read less often.
        if sum(map(len, state.backlog)) >= self._ctx.prefill_chunk:
            self._catch_up(state)

    def propose(self, trees: Sequence[DraftTree], states: Sequence[_State]) -> DraftPasses:
        wanted = [
            bool(tree.frontier(())) and self._backbone.serves(state.context)
            for tree, state in zip(trees, states, strict=True)
        ]
        active = [(tree, state) for tree, state, chosen in zip(trees, states, wanted, strict=True) if chosen]
        if not active:
            return
        yield DraftPass([[ROOT] * chosen for chosen in wanted], len(active), reach=self._num_proposals)
        for _, state in active:
            self._catch_up(state)
        embeddings = self._embed(
            [], tokens=[token for tree, _ in active for token in (tree.token_ids[-1], *self._masks)]
        )["rows"]
        block = self._backbone.run([state.context for _, state in active], embeddings)
        yield from self._grower.grow(self.name, trees, wanted, block)

    def _catch_up(self, state: _State) -> None:
        if state.backlog:
            features, state.backlog = self._ctx.runtime.join(state.backlog, 0), []
            self._backbone.add(state.context, features)


def _relative_size(checkpoint: BlockCheckpoint, heads: Heads, target: Model) -> float:
    """The number of weights that a block's pass reads, divided by the target's."""
    params = checkpoint.parameters(unread_weights())
    Backbone(checkpoint.config, params)
    assert heads.head
    own = sum(m.source.num_rows * m.source.shape[-1] for m in [*params.usage, heads.head])
    return own / sum(tensor.num_rows * tensor.shape[-1] for tensor in target.checkpoint.tensors.values())
