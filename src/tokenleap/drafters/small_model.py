"""Drafts with a smaller language model that has the target's vocabulary."""

from collections.abc import Sequence
from weakref import WeakSet

from tokenleap.backends.cache import Cache
from tokenleap.backends.interface import Array, Floats
from tokenleap.drafters.protocol import Draft, Drafter, DrafterContext, DraftPasses, DraftTree
from tokenleap.drafters.shortlist import Shortlist
from tokenleap.drafters.stepwise import Expansion, StepwiseDrafter
from tokenleap.errors import DraftError
from tokenleap.models.loading import Model
from tokenleap.models.runner import ModelRunner, SequenceInput


class SmallModelDraft(Draft):
    def __init__(self, model: Model, *, shortlisted: bool = False) -> None:
        self.model, self._shortlist = model, Shortlist(model) if shortlisted else None
        self.name, self.device = model.name, model.backend.device
        self._fits: WeakSet[Model] = WeakSet()

    def drafter(self, ctx: DrafterContext) -> Drafter:
        if ctx.target not in self._fits:
            _check_vocabulary(self.model, ctx.target)
            self._fits.add(ctx.target)
        return SmallModelDrafter(self.model, ctx, self._shortlist)


class SmallModelDrafter(StepwiseDrafter):
    name = "model"

    def __init__(self, model: Model, ctx: DrafterContext, shortlist: Shortlist | None) -> None:
        super().__init__(ctx)
        self._shortlist = shortlist
        self._mask: dict[str, Floats] = {}  # for this step
        self._runner = ModelRunner(model.network, ctx.runtime)
        self.relative_cost = model.bytes_per_pass / ctx.target.bytes_per_pass

    def new_state(self) -> Cache:
        return self._runner.new_cache(self.ctx.slots, self.ctx.max_pending)

    def held_bytes(self, length: int) -> int:
        return sum(spec.bytes_read(length) for spec in self._runner.network.cache_specs)

    def begin(self, state: Cache, prompt: list[int], cached: int) -> None:
        state.reuse(self._known(prompt))

    def propose(self, trees: Sequence[DraftTree], states: Sequence[Cache]) -> DraftPasses:
        if self._shortlist:
            self._mask = {"mask": self._shortlist.mask([tree.token_ids for tree in trees])}
        return super().propose(trees, states)

    def settle(self, tree: DraftTree, state: Cache) -> int:
        if state.num_pending:
            state.follow(tree.token_ids[len(state.tokens) : -1])
        return len(tree.token_ids) - 1 - len(state.tokens)

    def catch_up(self, state: Cache, tokens: list[int]) -> None:
        self._runner.run([SequenceInput.chain(state, self._known(tokens))], **self._mask)
        state.keep(range(len(tokens)))

    def run(self, expansions: Sequence[Expansion]) -> Array:
        sequences = [expansion.next_input(expansion.state) for expansion in expansions]
        return self._runner.run(
            [sequence._replace(tokens=self._known(sequence.tokens)) for sequence in sequences], **self._mask
        ).logits

    def _known(self, tokens: list[int]) -> list[int]:
        """The target's embedding may have more spare rows than the draft's."""
        size = self._runner.network.vocab_size
        return [token if token < size else 0 for token in tokens]


def _check_vocabulary(draft: Model, target: Model) -> None:
    """Models of one family may differ in a few added tokens at the end, and in nothing else."""
    ours, theirs = draft.tokenizer.vocabulary, target.tokenizer.vocabulary
    shared = min(len(ours), len(theirs))
    differing = min(((index, token) for token, index in theirs.items() if ours.get(token) != index), default=None)
    if differing and differing[0] < shared:
        detail = f"token {differing[0]} is {draft.tokenizer.core.id_to_token(differing[0])!r}, not {differing[1]!r}"
    elif abs(len(ours) - len(theirs)) > 128:
        detail = f"it has {len(ours):,} tokens, not {len(theirs):,}"
    else:
        return
    raise DraftError(
        f"the vocabulary of {draft.name} differs from {target.name}'s ({detail}); use a draft of its family"
    )
