"""The daemon's ring of target features, and the context keys and values that it keeps in step with them."""

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.interface import Backend, Floats, Precision
from tokenleap.models.drafts.block.network import BlockCheckpoint
from tokenleap.models.drafts.block.ring import RingRunner

# Rotary angles lose precision as positions grow, so beyond this they are counted from a new origin.
_FURTHEST = 1 << 15


class FeatureRing:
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
        self._runner = RingRunner(backbone, self._runtime, backend.prefill_chunk)
        self._ring = self._runner.new_ring()
        self._origin = 0  # the position that the keys count as 0
        self._changed = np.zeros(capacity, bool)  # by slot, since its keys were made

    def write(self, start: int, rows: Floats, first_column: int = 0) -> None:
        slots, columns = self._slots(start, len(rows)), slice(first_column, first_column + rows.shape[1])
        self._changed[slots] |= (self._features[slots, columns] != rows).any(1)
        self._features[slots, columns] = rows

    def read(self, start: int, count: int) -> Floats:
        return self._features.take(self._slots(start, count), 0)

    def propose(self, committed: int, context_length: int, embeddings: Floats) -> Floats:
        """Keys are made again only from the first position that is new, or whose features have changed."""
        ring, backbone, first = self._ring, self._runner.backbone, committed - context_length
        # With one rotary base only distances matter. With two, the protocol's rule that the context starts at 0 does.
        slack = _FURTHEST if backbone.rope is backbone.context_rope else 0
        if not 0 <= first - self._origin <= slack:
            self._origin = first
            ring.cache.resume(0, 0)
        start = first - self._origin
        good = max(min(ring.length - start, context_length), 0) if ring.cache.first <= start else 0
        if len(changed := np.flatnonzero(self._changed[self._slots(first, good)])):
            good = int(changed[0])
        ring.cache.resume(start + good, start)
        self._runner.add(ring, self.read(first + good, context_length - good))
        self._changed[self._slots(first, context_length)] = False
        return self._runtime.to_numpy(self._runner.run([ring], embeddings).normed)

    def _slots(self, start: int, count: int) -> NDArray[np.intp]:
        return (start % self.capacity + np.arange(count)) % self.capacity
