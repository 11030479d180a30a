"""Ends a model's reasoning when it has used its budget, by forcing the tokens that close it."""

import codecs
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.checkpoints.tokenizer import Tokenizer


class ReasoningBudget(NamedTuple):
    num_tokens: int
    tags: Reasoning
    closing: tuple[int, ...]  # These tokens are forced once the budget is spent.


def budget_for(
    num_tokens: int | None, tags: Reasoning | None, tokenizer: Tokenizer, *, may_call: bool
) -> ReasoningBudget | None:
    if num_tokens is None or tags is None:
        return None
    # Models write this tag on a line of its own. In Harmony, a call has another header than an answer.
    closing = "\n" * (tags.closer == "</think>") + tags.closer + ("" if may_call else tags.answer_header)
    return ReasoningBudget(num_tokens, tags, tuple(tokenizer.encode(closing)))


class _Phase(Enum):
    MAY_OPEN = auto()  # Only white space has been written outside the reasoning, so an opener counts.
    REASONING = auto()
    ANSWER = auto()


class _Place(NamedTuple):
    phase: _Phase
    spent: int = 0
    recent: bytes = b""
    forced: tuple[int, ...] = ()


class BudgetKeeper:
    """One answer's place in its budget. It depends on the answer's tokens alone, so drafts cannot change it."""

    def __init__(self, budget: ReasoningBudget, piece: Callable[[int], bytes]) -> None:
        self._budget, self._piece = budget, piece
        self._opener, self._closer = budget.tags.opener.encode(), budget.tags.closer.encode()
        self._place = self._checked(_Place(_Phase.REASONING if budget.tags.begun else _Phase.MAY_OPEN))

    def advance(self, token: int) -> None:
        self._place = self._after(self._place, token)

    def forced_after(self, drafted: Sequence[int]) -> tuple[int, ...]:
        if self._place.spent + len(drafted) < self._budget.num_tokens:
            return ()
        return reduce(self._after, drafted, self._place).forced

    def _after(self, place: _Place, token: int) -> _Place:
        if place.phase is _Phase.ANSWER:
            return place
        if place.forced:
            if token != place.forced[0]:  # A grammar ruled it out, so the tag was part of that grammar's own text.
                return _Place(_Phase.ANSWER)
            return place._replace(forced=place.forced[1:]) if place.forced[1:] else _Place(_Phase.MAY_OPEN, place.spent)
        phase: _Phase = place.phase
        recent = place.recent + self._piece(token)
        spent = place.spent + (phase is _Phase.REASONING)
        if phase is _Phase.REASONING and self._closer in recent:
            phase, recent = _Phase.MAY_OPEN, recent.partition(self._closer)[2]
        if phase is _Phase.MAY_OPEN:
            recent = recent.lstrip()
            if recent.startswith(self._opener):
                phase, recent = _Phase.REASONING, recent[len(self._opener) :]
            elif not self._opener.startswith(recent):
                phase = _Phase.ANSWER
        return self._checked(_Place(phase, spent, recent[-len(self._opener + self._closer) :]))

    def _checked(self, place: _Place) -> _Place:
        """The model may first finish a character, or a closer that it has begun."""
        excess = place.spent - self._budget.num_tokens
        if place.phase is not _Phase.REASONING or excess < 0:
            return place
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(place.recent)
        is_closing = any(place.recent.endswith(self._closer[:length]) for length in range(1, len(self._closer)))
        if decoder.getstate()[0] or (is_closing and excess < len(self._closer)):
            return place
        return place._replace(forced=self._budget.closing)
