"""Drafts with a smaller language model that has the target's vocabulary."""

from collections.abc import Sequence

from tokenleap.backends.interface import Array, Floats
from tokenleap.drafters.protocol import DrafterContext, DraftPasses, TokenTree
from tokenleap.drafters.shortlist import Shortlist
from tokenleap.drafters.stepwise import Expansion, StepwiseDrafter
from tokenleap.drafters.window import Window
from tokenleap.models.loading import Model
from tokenleap.models.runner import ModelRunner, SequenceInput


class SmallModelDrafter(StepwiseDrafter):
    name = "model"

    def __init__(self, model: Model, ctx: DrafterContext, shortlist: Shortlist | None) -> None:
        super().__init__(ctx)
        self._shortlist = shortlist
        self._mask: dict[str, Floats] = {}  # for this step
        self._runner = ModelRunner(model.network, ctx.runtime)
        self._window_size = min(ctx.slots, model.network.max_context)
        self.relative_cost = model.bytes_per_pass / ctx.target.bytes_per_pass

    def new_state(self) -> Window:
        pending = self.ctx.max_pending
        return Window(self._runner.new_cache(self._window_size + pending, pending), self._window_size)

    def held_bytes(self, length: int) -> int:
        return sum(spec.bytes_read(min(length, self._window_size)) for spec in self._runner.network.cache_specs)

    def begin(self, state: Window, prompt: list[int], cached: int) -> None:
        state.restart(self._known(prompt))

    def expand(self, trees: Sequence[TokenTree], states: Sequence[Window]) -> DraftPasses:
        if self._shortlist:
            self._mask = {"mask": self._shortlist.mask(trees)}
        return super().expand(trees, states)

    def unread(self, tree: TokenTree, state: Window) -> list[int]:
        return state.unread(tree.token_ids, tree.max_backlog)

    def catch_up(self, state: Window, tokens: list[int]) -> None:
        self._runner.run([SequenceInput.chain(state.cache, self._known(tokens))], **self._mask)
        state.cache.keep(range(len(tokens)))

    def run(self, expansions: Sequence[Expansion]) -> Array:
        inputs = [expansion.next_input(expansion.state.cache) for expansion in expansions]
        inputs = [each._replace(tokens=self._known(each.tokens)) for each in inputs]
        return self._runner.run(inputs, **self._mask).logits

    def _known(self, tokens: list[int]) -> list[int]:
        """The target's embedding may have more spare rows than the draft's."""
        size = self._runner.network.vocab_size
        return [token if token < size else 0 for token in tokens]
