"""What is worked out once for a small model and a target of another vocabulary."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.drafters.text.turns import TurnSplitter
from tokenleap.drafters.text.vocabulary import Vocabulary
from tokenleap.errors import PromptError
from tokenleap.models.loading import Model


class Translation(NamedTuple):
    tokens: list[int]  # These are the draft's, up to where the answer begins.
    rest: bytes  # This text follows them.
    contents: list[str]  # The tokens have these texts from the prompt, in this order, and nothing else of it.


class Bridge:
    def __init__(self, draft: Vocabulary, draft_template: ChatTemplate | None, target: Model) -> None:
        self.draft, self.target = draft, Vocabulary(target.tokenizer, target.network.vocab_size)
        self._draft_template = draft_template
        self._splitter = TurnSplitter(target.template, target.tokenizer) if target.template and draft_template else None
        markers = sorted((self.target.piece(token).decode() for token in self.target.markers), key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self.noise_ids = self._noise_ids()  # They are made now, or their time would count as a draft pass's.

    def translate_prompt(self, token_ids: list[int]) -> Translation:
        """A conversation is written again in the draft's own template, and anything else is one plain text.

        The target's markers are left out of both.
        """
        prompt = self.target.spell(token_ids).decode(errors="replace")
        messages = self._splitter.split(prompt) if self._splitter else []
        if messages and self._draft_template:
            *history, answer = ({**each, "content": self._marker.sub("", each["content"])} for each in messages)
            history = [{**each, "content": text} for each in history if (text := each["content"].strip())]
            with suppress(PromptError):
                if tokens := self._draft_template.encode(history):
                    return Translation(tokens, answer["content"].lstrip().encode(), [m["content"] for m in history])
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
