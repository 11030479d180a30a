"""Drafts with a smaller language model that has the target's vocabulary."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.cache import CacheLayout
from tokenleap.backends.interface import Array, Floats, SamplingRule
from tokenleap.drafters.protocol import DrafterContext, DraftPasses, TokenTree
from tokenleap.drafters.shortlist import Shortlist
from tokenleap.drafters.stepwise import Expansion, StepwiseDrafter
from tokenleap.drafters.window import SavedWindows, Window
from tokenleap.models.loading import Model
from tokenleap.models.runner import ModelRunner, SequenceInput
from tokenleap.prefix_cache.keys import TextKeys
from tokenleap.prefix_cache.prefixes import PrefixCache


class SmallModelDrafter(StepwiseDrafter):
    name = "model"

    def __init__(self, model: Model, ctx: DrafterContext, shortlist: Shortlist | None, window: int = 0) -> None:
        """It reads at most `window` tokens of a text, or with 0 as many as the model can."""
        super().__init__(ctx)
        self._shortlist = shortlist
        self._mask: dict[str, Floats] = {}  # It covers all the trees of this step.
        self._not_own: dict[TokenTree, NDArray[np.intp]] = {}
        self._runner = ModelRunner(model.network, ctx.runtime)
        self._window_size = min(window or ctx.slots, model.network.max_context)
        slots, specs = self._window_size + ctx.max_pending, model.network.cache_specs
        self._layout = CacheLayout(ctx.runtime, specs, slots, ctx.max_pending, ctx.caches.budget)
        identity = repr((model.identity, ctx.runtime.arithmetic()))
        self._windows = SavedWindows(PrefixCache(ctx.caches, self._layout, model.name, identity))
        self.relative_cost = model.bytes_per_pass / ctx.target.bytes_per_pass

    def new_state(self) -> Window:
        return Window(self._layout.new_cache(), self._window_size)

    def begin(self, state: Window, prompt: list[int], cached: int, keys: TextKeys) -> None:
        state.keys = keys
        self._windows.resume(state, self._known(prompt[:-1]))

    def end(self, state: Window, token_ids: list[int]) -> None:
        self._windows.save(state)

    def release(self, state: Window) -> None:
        state.cache.release()

    def reset(self) -> None:
        self._windows.forget()

    def expand(self, trees: Sequence[TokenTree], states: Sequence[Window]) -> DraftPasses:
        if self._shortlist:
            mask, self._not_own = self._shortlist.masks(trees)
            self._mask = {"mask": mask}
        return super().expand(trees, states)

    def sampling_rule(self, tree: TokenTree, node: int) -> SamplingRule:
        return self._within_shortlist(tree, tree.sampling_rule(node))

    def _within_shortlist(self, tree: TokenTree, rule: SamplingRule) -> SamplingRule:
        """What is on the shortlist for another request's sake is ruled out, or a proposal would tell of its text."""
        if (not_own := self._not_own.get(tree)) is None:
            return rule

        def adjust(logits: Floats) -> None:
            logits[not_own] = -np.inf
            if rule.adjust:
                rule.adjust(logits)

        return rule._replace(adjust=adjust)

    def unread(self, tree: TokenTree, state: Window) -> list[int]:
        return state.unread(tree.token_ids, tree.max_backlog)

    def catch_up(self, state: Window, tokens: list[int]) -> None:
        for chunk in self._windows.uncached_chunks(state, self._known(tokens), self.ctx.prefill_chunk):
            self._runner.run([SequenceInput.chain(state.cache, chunk)], **self._mask)
            state.cache.keep(range(len(chunk)))

    def run(self, expansions: Sequence[Expansion]) -> Array:
        inputs = [expansion.next_input(expansion.state.cache) for expansion in expansions]
        inputs = [each._replace(tokens=self._known(each.tokens)) for each in inputs]
        return self._runner.run(inputs, **self._mask).logits

    def _known(self, tokens: list[int]) -> list[int]:
        """The target's embedding may have more spare rows than the draft's."""
        size = self._runner.network.vocab_size
        return [token if token < size else 0 for token in tokens]
