"""One request's text in the draft's tokens, kept up to date as the target writes."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from tokenleap.backends.cache import common_prefix
from tokenleap.drafters.text.bridge import Bridge
from tokenleap.drafters.text.vocabulary import whole_characters

_MAX_SEAM_TOKENS = 3


class Transcript:
    """The text is `token_ids`, which are final, followed by the bytes of the `seam`, which are not.

    The seam is the end of the text whose tokens depend on what comes next: "\\n" may become "\\n   ", " neigh" may
    become " neighbour", and "\\n\\n" is one token at the end of a text but two before a word.
    """

    def __init__(self, bridge: Bridge, target_ids: list[int], num_prompt_tokens: int) -> None:
        self._bridge = bridge
        prompt, output = target_ids[:num_prompt_tokens], target_ids[num_prompt_tokens:]
        self.token_ids, self.seam, self._contents = bridge.translate_prompt(prompt, output)
        self.spellings: list[list[int]] = []  # These are the likely ways to begin the seam in the draft's tokens.
        self._blank = not self.seam
        self._num_read = num_prompt_tokens  # It counts the target's tokens.
        self._target_ids, self._translated = target_ids, (len(self.token_ids), num_prompt_tokens)
        self._target_ends: list[int] = []  # Each of the target's tokens ends at this byte of its text, less markers.
        self._places: list[int] = []
        self._draft_chunks: dict[bytes, list[int]] = {}
        self._target_chunks: dict[bytes, list[int]] = {}
        self._settle()
        self._answer_starts = len(self.token_ids), num_prompt_tokens

    @property
    def tokens_per_target_token(self) -> float:
        """The ratio in the answer so far. It is about 3 for a script that the draft spells byte by byte."""
        own, targets = self._answer_starts
        return (len(self.token_ids) + len(self.spellings[0]) - own + 2) / (self._num_read - targets + 2)

    def in_draft_tokens(self, text: bytes) -> list[int]:
        return self._bridge.draft.encode(text, self._draft_chunks)

    def in_target_tokens(self, text: bytes) -> list[int]:
        return self._bridge.target.encode(text, self._target_chunks)

    def follow(self, target_ids: list[int]) -> None:
        """Takes in what the target has added since the last call."""
        target = self._bridge.target
        added = target.spell([token for token in target_ids[self._num_read :] if token not in target.markers])
        self._num_read = len(target_ids)
        if self._blank:  # White space after a reasoning tag is no part of an answer in the draft's template.
            added = added.lstrip()
            self._blank = not added
        self.seam += added
        self._settle()

    def places(self, positions: Iterable[int]) -> Iterable[int]:
        """For indices into `token_ids`, the last of the target's tokens that each can tell of. It may err late."""
        if len(self._places) < len(self.token_ids):
            self._align()
        return map(self._places.__getitem__, positions)

    def _align(self) -> None:
        draft, target, ends = self._bridge.draft, self._bridge.target, self._target_ends
        for token in self._target_ids[len(ends) : self._num_read]:
            ends.append((ends[-1] if ends else 0) + (0 if token in target.markers else len(target.piece(token))))
        offsets = [] if self._places else self._offsets_of_prompt()
        # What follows the translated prompt is the end of the target's text, byte for byte, up to the seam.
        sizes = [len(draft.piece(token)) for token in self.token_ids[len(self._places) + len(offsets) :]]
        offsets += [*accumulate(sizes, initial=ends[-1] - len(self.seam) - sum(sizes))][1:]
        for offset in offsets:
            self._places.append(max(bisect_left(ends, offset), self._places[-1] if self._places else 0))

    def _offsets_of_prompt(self) -> list[int]:
        """For each token of the translated prompt, how many bytes of the target's text it can tell of.

        A token of the draft's template tells of all that precedes the next content. Searching the draft's text from
        its start and the target's from its end can only make an offset too large.
        """
        draft, target, (count, num_prompt_tokens) = self._bridge.draft, self._bridge.target, self._translated
        own = draft.spell(self.token_ids[:count])
        theirs = target.spell([token for token in self._target_ids[:num_prompt_tokens] if token not in target.markers])
        if not self._contents:
            return [0] * count
        contents, own_starts, at = [content.encode() for content in self._contents], [], 0
        for content in contents:
            if (at := own.find(content, at)) < 0:
                return [len(theirs)] * count
            own_starts.append(at)
            at += len(content)
        offsets, at = np.full(len(own) + 1, len(theirs)), len(theirs)
        for content, own_start in zip(reversed(contents), reversed(own_starts), strict=True):
            if (start := theirs.rfind(content, 0, at)) >= 0:
                offsets[:own_start] = at = start
                offsets[own_start : own_start + len(content) + 1] = np.arange(start, start + len(content) + 1)
        ends: list[int] = offsets[[*accumulate(len(draft.piece(token)) for token in self.token_ids[:count])]].tolist()
        return ends

    def _settle(self) -> None:
        """Moves the tokens that can no longer change from the seam to `token_ids`."""
        draft, text = self._bridge.draft, self.seam
        tokens = before_word = self.in_draft_tokens(text)
        if text[-1:].isspace():
            before_word = self.in_draft_tokens(text + b"a")[:-1]
        starts = [0, *accumulate(len(draft.piece(token)) for token in tokens)]
        text = draft.spell(tokens)

        def is_open(index: int) -> bool:
            rest = text[starts[index] :]
            return len(self._bridge.extensions(rest)) > 0 or starts[index] >= len(whole_characters(text))

        earliest = max(len(tokens) - _MAX_SEAM_TOKENS, 0)
        final = next((index for index in range(earliest, len(tokens)) if is_open(index)), len(tokens))
        final = min(final, max(common_prefix(tokens, before_word), earliest))
        self.token_ids += tokens[:final]
        self.seam = text[starts[final] :]
        self.spellings = [tokens[final:]]
        if before_word != tokens and before_word[:final] == tokens[:final]:
            self.spellings.append(before_word[final:])
