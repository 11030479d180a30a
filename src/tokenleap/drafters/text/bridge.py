"""What is worked out once for a small model and a target of another vocabulary."""

import re
from bisect import bisect_left
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.reasoning import MARKERS
from tokenleap.drafters.text.turns import TurnSplitter
from tokenleap.drafters.text.vocabulary import Vocabulary
from tokenleap.errors import PromptError
from tokenleap.models.loading import Model

_WORD = re.compile(rb" [A-Za-z][a-z]*")
_REASONING = re.compile("|".join(rf"\s*{re.escape(a)}(?!\s*{re.escape(b)})" for a, b in MARKERS))
# A draft that has never been trained to reason guesses better with a sample of how that sounds in its system message.
REASONING_VOICE = (
    "Okay, let me see. The user wants me to work this out, so I need to think about how. "
    "First, I should recall what I know. Hmm, but wait, maybe I need to check that."
)


class Translation(NamedTuple):
    tokens: list[int]  # These are the draft's, up to where the answer begins.
    rest: bytes  # This text follows them.
    contents: list[str]  # The tokens have these texts from the prompt, in this order, and nothing else of it.


class Bridge:
    def __init__(self, draft: Vocabulary, draft_template: ChatTemplate | None, target: Model, voice: str = "") -> None:
        """`voice` ends the draft's system message whenever the answer begins with reasoning."""
        self._voice = voice
        self.draft, self.target = draft, Vocabulary(target.tokenizer, target.network.vocab_size)
        self._draft_template = draft_template
        self._splitter = TurnSplitter(target.template, target.tokenizer) if target.template and draft_template else None
        markers = sorted((self.target.piece(token).decode() for token in self.target.markers), key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self.noise_ids = self._noise_ids()  # They are made now, or their time would count as a draft pass's.
        # The target would have written a word as one token if it has one, so such a token never extends its text.
        self._pieces = sorted(p for p in draft.by_piece if not (_WORD.fullmatch(p) and p in self.target.by_piece))
        self._piece_tokens = np.array([draft.by_piece[piece] for piece in self._pieces], np.intp)

    def extensions(self, written: bytes) -> NDArray[np.intp]:
        """The draft's tokens that begin with what the target has `written`, and may go on as the target does."""
        first = bisect_left(self._pieces, written + b"\0")
        return self._piece_tokens[first : bisect_left(self._pieces, written + b"\xff" * 8, first)]

    def translate_prompt(self, token_ids: list[int], output: list[int]) -> Translation:
        """A conversation is written again in the draft's own template, and anything else is one plain text.

        The target's markers are left out of both. `output` is the answer so far, and only says whether it reasons.
        """
        prompt = self.target.spell(token_ids).decode(errors="replace")
        messages = self._splitter.split(prompt) if self._splitter else []
        if messages and self._draft_template:
            *history, answer = ({**each, "content": self._marker.sub("", each["content"])} for each in messages)
            history = [{**each, "content": text} for each in history if (text := each["content"].strip())]
            contents = [each["content"] for each in history]
            forms = [history]
            if self._voice and _REASONING.match(messages[-1]["content"] + self.target.tokenizer.decode(output[:8])):
                forms.insert(0, _with_voice(history, self._voice))
            for form in forms:
                with suppress(PromptError):
                    if tokens := self._draft_template.encode(form):
                        return Translation(tokens, answer["content"].lstrip().encode(), contents)
        tokenizer = self.draft.tokenizer
        start = min(tokenizer.end_tokens, default=0) if tokenizer.start_token is None else tokenizer.start_token
        text = self.target.spell([token for token in token_ids if token not in self.target.markers])
        return Translation([start], text, [])

    def _noise_ids(self) -> NDArray[np.int32]:
        """For each draft token, the target token with the same bytes, or else an id that no target token has."""
        ids = np.arange(self.draft.size, dtype=np.int32) + self.target.size
        twins = self.target.by_piece
        for piece, token in self.draft.by_piece.items():
            if piece in twins:
                ids[token] = twins[piece]
        return ids


def _with_voice(history: list[dict[str, Any]], voice: str) -> list[dict[str, Any]]:
    if history and history[0]["role"] == "system":
        return [{"role": "system", "content": f"{history[0]['content']}\n\n{voice}"}, *history[1:]]
    return [{"role": "system", "content": voice}, *history]
