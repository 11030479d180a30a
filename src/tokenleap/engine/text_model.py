"""A model without its weights: all that making a request and reading its answer need."""

from dataclasses import dataclass, replace

from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.presets import Presets
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.sampling import Sampling, published_sampling
from tokenleap.models.loading import Model


@dataclass(frozen=True)
class TextModel:
    """Any thread may use it, and it can be sent to another process."""

    name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    sampling: Sampling  # A request gets these settings where it has none of its own.
    context: int
    needs_snapshots: bool
    presets: Presets

    @classmethod
    def of(cls, model: Model, context: int, *, needs_snapshots: bool = False) -> "TextModel":
        size, presets = model.network.vocab_size, model.checkpoint.presets
        sampling = replace(published_sampling(model.checkpoint.published_sampling()), seed=presets.seed)
        return cls(model.name, model.tokenizer, model.template, size, sampling, context, needs_snapshots, presets)
