"""A language model as a draft: in the target's tokens if it has the same vocabulary, and through text if not."""

from functools import cached_property
from weakref import WeakKeyDictionary

from tokenleap.drafters.protocol import Draft, Drafter, DrafterContext
from tokenleap.drafters.small_model import SmallModelDrafter
from tokenleap.drafters.text.bridge import REASONING_VOICE, Bridge
from tokenleap.drafters.text.drafter import TextDrafter
from tokenleap.drafters.text.vocabulary import Vocabulary
from tokenleap.models.loading import Model
from tokenleap.reporting import log

_MAX_ADDED_TOKENS = 128


class ModelDraft(Draft):
    def __init__(self, model: Model, *, automatic: bool = False) -> None:
        """A draft that tokenleap chose itself is `automatic`: it is known to be weak, and logs no note."""
        self.model, self._automatic = model, automatic
        self.name, self.device, self.identity = model.name, model.backend.device, model.identity
        # A target that shares the draft's vocabulary has None.
        self._bridges: WeakKeyDictionary[Model, Bridge | None] = WeakKeyDictionary()

    def drafter(self, ctx: DrafterContext) -> Drafter:
        target = ctx.target
        if target not in self._bridges:
            same = _same_vocabulary(self.model, target)
            if not same and not self._automatic:
                log.info("%s has another vocabulary than %s, so it drafts through text", self.name, target.name)
            voice = REASONING_VOICE if self._automatic else ""
            self._bridges[target] = None if same else Bridge(self._vocabulary, self.model.template, target, voice)
        if bridge := self._bridges[target]:
            return TextDrafter(self.model, ctx, bridge, weak=self._automatic)
        return SmallModelDrafter(self.model, ctx, weak=self._automatic)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.model.tokenizer, self.model.network.vocab_size)


def _same_vocabulary(draft: Model, target: Model) -> bool:
    """Models of one family may differ in a few added tokens at the end, and in nothing else."""
    ours, theirs = draft.tokenizer.core, target.tokenizer.core
    sizes = ours.get_vocab_size(), theirs.get_vocab_size()
    return abs(sizes[0] - sizes[1]) <= _MAX_ADDED_TOKENS and all(
        ours.id_to_token(token) == theirs.id_to_token(token) for token in range(min(sizes))
    )
