"""The daemon's ring buffer of target features, and the draft's KV cache that is computed from them."""

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.interface import Backend, Floats, Precision
from tokenleap.models.drafts.block.context import ContextRunner
from tokenleap.models.drafts.block.network import BlockCheckpoint

# RoPE angles lose precision at large positions, so beyond this one positions restart from a new origin.
_MAX_POSITION = 1 << 15


class FeatureRing:
    """Holds [capacity, num_captured * width] features. Position p is in slot p % capacity."""

    def __init__(
        self, checkpoint: BlockCheckpoint, capacity: int, backend: Backend, quant: str, threads: int | None
    ) -> None:
        outline = checkpoint.outline
        self.capacity, self.num_captured = capacity, checkpoint.num_captured
        self.width = outline.feature_width // self.num_captured
        self.block_shape = (outline.block_size, outline.sizes.hidden)
        self._features = np.zeros((capacity, outline.feature_width), np.float32)
        self._runtime = backend.runtime(threads)
        backbone = checkpoint.load_backbone(backend.weights(Precision(quant, quant)), capacity)
        self._runner = ContextRunner(backbone, self._runtime, backend.prefill_chunk)
        self._context = self._runner.new_context()
        self._origin = 0  # RoPE treats this position as 0.
        # A slot is marked if its features have changed since its KV was written.
        self._changed = np.zeros(capacity, bool)

    def write(self, start: int, rows: Floats, first_column: int = 0) -> None:
        slots, columns = self._slots(start, len(rows)), slice(first_column, first_column + rows.shape[1])
        self._changed[slots] |= (self._features[slots, columns] != rows).any(1)
        self._features[slots, columns] = rows

    def read(self, start: int, count: int) -> Floats:
        return self._features.take(self._slots(start, count), 0)

    def propose(self, committed: int, context_length: int, embeddings: Floats) -> Floats:
        """Runs the block `embeddings` [block_size, hidden] on the `context_length` positions before `committed`.

        Returns [block_size, hidden], after the final norm. Keys and values are recomputed only from the first
        position that is new or whose features have changed.
        """
        context, backbone, first = self._context, self._runner.backbone, committed - context_length
        # The protocol puts the context at position 0. With one RoPE base only distances matter, so any offset will do.
        max_offset = _MAX_POSITION if backbone.rope is backbone.context_rope else 0
        if not 0 <= first - self._origin <= max_offset:
            self._origin = first
            context.move_to([])
        start = first - self._origin
        reusable = max(min(len(context.tokens) - start, context_length), 0) if context.first <= start else 0
        if len(changed := np.flatnonzero(self._changed[self._slots(first, reusable)])):
            reusable = int(changed[0])
        context.move_to([0] * (start + reusable), start)
        self._runner.add(context, self.read(first + reusable, context_length - reusable))
        self._changed[self._slots(first, context_length)] = False
        return self._runtime.to_numpy(self._runner.run([context], embeddings).normed)

    def _slots(self, start: int, count: int) -> NDArray[np.intp]:
        return (start % self.capacity + np.arange(count)) % self.capacity
