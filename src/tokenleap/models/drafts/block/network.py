"""A block draft's checkpoint: loading its backbone and heads, and checking that they fit a target."""

from dataclasses import replace

import numpy as np

from tokenleap.backends.interface import Weights
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.errors import DraftError
from tokenleap.models.drafts.block import formats
from tokenleap.models.drafts.block.backbone import MAX_CONTEXT, Backbone
from tokenleap.models.drafts.block.heads import Heads
from tokenleap.models.families.gemma3 import Gemma3
from tokenleap.models.families.gemma4 import Gemma4
from tokenleap.models.loading import Model, unread_weights
from tokenleap.models.parameters import Parameters
from tokenleap.reporting import log


class BlockCheckpoint:
    """A validated checkpoint. `outline` and `heads_outline` are the backbone and the heads with no weights read.

    The two load separately, since the backbone may run in another process.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.standard = formats.standardise(checkpoint)
        self.name, self.config = checkpoint.name, self.standard.config
        params = self.parameters(unread_weights())
        self.outline, self.heads_outline = Backbone(self.config, params), Heads.of(self.config, params)
        params.skip("*rotary_emb.inv_freq")
        params.check_all_used()
        self.num_captured = self.outline.num_captured(self.config)
        self.num_proposals = self.outline.block_size - self.heads_outline.first_row

    @property
    def method(self) -> str:
        heads = self.heads_outline
        return "dspark" if heads.markov or heads.confidence else "dflash2" if heads.selector else "dflash"

    def parameters(self, weights: Weights) -> Parameters:
        return Parameters(self.standard.tensors, weights, str(self.standard.path))

    def load_backbone(self, weights: Weights, max_context: int = MAX_CONTEXT) -> Backbone:
        backbone = Backbone(self.config, self.parameters(weights), max_context)
        weights.finish(self.name)
        return backbone

    def load_heads(self, weights: Weights) -> Heads:
        heads = Heads.of(self.config, self.parameters(weights))
        weights.finish(f"the heads of {self.name}")
        return heads

    def captured_states(self, target: Model) -> list[int]:
        """The target's states that the draft reads, as `Network.forward` numbers them: layer i outputs state i + 1."""
        sizes, count = target.network.sizes, self.num_captured
        if self.outline.feature_width != count * sizes.hidden:
            raise self._mismatch(
                target, f"it reads states {self.outline.feature_width // count} wide, not {sizes.hidden}"
            )
        if (depth := self.config.count("num_target_layers", sizes.layers)) != sizes.layers:
            raise self._mismatch(target, f"it was made for {depth} layers, not {sizes.layers}")
        layers = self.config.counts("target_layer_ids", [], low=-1)
        if not layers and count == 1:
            layers = [sizes.layers // 2]
        elif not layers and "num_captured_layers" in self.config:  # lucebox spaces the layers this way.
            layers = [1 + i * ((sizes.layers - 2) // (count - 1)) for i in range(count)]
        elif not layers:
            layers = [round(1 + i * (sizes.layers - 4) / (count - 1)) for i in range(count)]
        if not all(-1 <= layer < sizes.layers for layer in layers):
            raise self._mismatch(target, f"it captures layers {layers} of {sizes.layers}")
        return [layer + 1 for layer in layers]

    def fitted(self, heads: Heads, target: Model, weights: Weights) -> Heads:
        """A copy of `heads` that uses the target's embedding and head where the draft has none.

        For a reduced vocabulary, the needed rows of the target's head are loaded into `weights`.
        """
        network, ids = target.network, heads.token_ids
        size = network.vocab_size
        outputs = size if ids is None else len(ids)
        self.check_vocabulary(target)
        if (markov := heads.markov) and (markov.num_inputs, markov.num_outputs) != (size, outputs):
            log.warning(
                "%s: going on without its Markov head, which maps %d tokens to %d and should map %d to %d",
                *(self.name, markov.num_inputs, markov.num_outputs, size, outputs),
            )
            heads = heads.without_markov()
        if (
            isinstance(network, Gemma3 | Gemma4)
            and self.config.get("embeds_as_target")
            and "input_embedding_scale" not in self.config
        ):
            heads = replace(heads, embedding_scale=network.sizes.hidden**0.5)
        heads = replace(heads, embedding=heads.embedding or network.embedding)
        if ids is None:
            return replace(heads, head=heads.head or network.head)
        columns = np.full(size, -1, np.float32)
        columns[ids] = np.arange(len(ids))
        if heads.head is None:
            heads = replace(heads, head=weights.matrix(network.head.source.reordered(ids), "vocabulary"))
            weights.finish(f"the output head for {self.name}")
        return replace(heads, columns=weights.vector(columns))

    def check_vocabulary(self, target: Model) -> None:
        heads = self.heads_outline
        size, hidden, ids = target.network.vocab_size, self.outline.sizes.hidden, heads.token_ids
        outputs = size if ids is None else len(ids)
        found = [self.config.count("vocab_size", size), heads.embedding.source.num_rows if heads.embedding else size]
        for count in [*found, heads.selector.num_tokens if heads.selector else size]:
            if count != size:
                raise self._mismatch(target, f"its vocabulary has {count:,} tokens, not {size:,}")
        if heads.mask_token >= size:
            raise self._mismatch(target, f"its mask token is {heads.mask_token:,}, beyond a vocabulary of {size:,}")
        if ids is not None and (heads.selector or not len(ids) or ids.min() < 0 or ids.max() >= size):
            raise self._mismatch(target, "its reduced vocabulary (d2t) does not map to the target's")
        if heads.head and heads.head.source.num_rows != outputs:
            raise self._mismatch(
                target, f"its head has {heads.head.source.num_rows:,} rows for a vocabulary of {outputs:,}"
            )
        if hidden != target.network.sizes.hidden and not (heads.embedding and heads.head):
            raise self._mismatch(target, f"it is {hidden} wide, so it cannot use the target's embedding and head")

    def _mismatch(self, target: Model, why: str) -> DraftError:
        return DraftError(f"{self.name} does not fit {target.name} ({why}); use a draft that was made for this model")
