"""One request's text in the draft's tokens, kept up to date as the target writes."""

from itertools import accumulate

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
        self.token_ids, self.seam = bridge.translate_prompt(target_ids[:num_prompt_tokens])
        self.spellings: list[list[int]] = []  # the likely ways to begin the seam in the draft's tokens
        self._blank = not self.seam
        self._num_read = num_prompt_tokens  # of the target's tokens
        self._settle()
        self._answer_starts = len(self.token_ids), num_prompt_tokens

    @property
    def tokens_per_target_token(self) -> float:
        """In the answer so far. It is about 3 for a script that the draft spells byte by byte."""
        own, targets = self._answer_starts
        return (len(self.token_ids) + len(self.spellings[0]) - own + 2) / (self._num_read - targets + 2)

    def follow(self, target_ids: list[int]) -> None:
        """Takes in what the target has added since the last call."""
        target = self._bridge.target
        added = target.spell([token for token in target_ids[self._num_read :] if token not in target.markers])
        self._num_read = len(target_ids)
        if self._blank:  # white space after a reasoning tag is no part of an answer in the draft's template
            added = added.lstrip()
            self._blank = not added
        self.seam += added
        self._settle()

    def _settle(self) -> None:
        """Moves the tokens that can no longer change from the seam to `token_ids`."""
        draft, text = self._bridge.draft, self.seam
        tokens = before_word = draft.encode(text)
        if text[-1:].isspace():
            before_word = draft.encode(text + b"a")[:-1]
        starts = [0, *accumulate(len(draft.piece(token)) for token in tokens)]
        text = draft.spell(tokens)

        def is_open(index: int) -> bool:
            rest = text[starts[index] :]
            return len(draft.longer_than(rest)) > 0 or starts[index] >= len(whole_characters(text))

        earliest = max(len(tokens) - _MAX_SEAM_TOKENS, 0)
        final = next((index for index in range(earliest, len(tokens)) if is_open(index)), len(tokens))
        final = min(final, max(common_prefix(tokens, before_word), earliest))
        self.token_ids += tokens[:final]
        self.seam = text[starts[final] :]
        self.spellings = [tokens[final:]]
        if before_word != tokens and before_word[:final] == tokens[:final]:
            self.spellings.append(before_word[final:])
