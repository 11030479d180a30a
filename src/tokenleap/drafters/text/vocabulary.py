"""A tokenizer seen as bytes, for stretches of text that may begin or end anywhere, even inside a character."""

import re
from bisect import bisect_left
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from tokenleap.checkpoints.tokenizer import Tokenizer

_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")  # `surrogateescape` decodes stray bytes to this range.


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        """`size` is the number of rows of the model's logits."""
        self.tokenizer = tokenizer
        self.size = size
        self.piece = lru_cache(maxsize=None)(tokenizer.piece)
        self.markers = tokenizer.control_tokens
        # SentencePiece puts a space before a text. After a line break, which it joins to nothing, it does not.
        self._lead = "\n" if tokenizer.decode(tokenizer.encode("a")) != "a" else ""
        self._num_lead_tokens = len(tokenizer.encode(self._lead))

    def encode(self, data: bytes) -> list[int]:
        """Tokens that spell exactly `data`, but for any byte that the vocabulary cannot spell."""
        tokens: list[int] = []
        for part in _STRAY_BYTES.split(data.decode(errors="surrogateescape")):
            raw = part.encode(errors="surrogateescape")
            if part and not _STRAY_BYTES.match(part):
                found = self.tokenizer.encode(self._lead + part)[self._num_lead_tokens :]
                if self.spell(found) == raw:  # A normaliser may have changed the text.
                    tokens += found
                    continue
            tokens += [self.by_piece[byte] for i in range(len(raw)) if (byte := raw[i : i + 1]) in self.by_piece]
        return tokens

    def spell(self, tokens: list[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def longer_than(self, prefix: bytes) -> NDArray[np.intp]:
        """The tokens that begin with `prefix` and go on."""
        pieces, tokens = self._sorted
        first = bisect_left(pieces, prefix + b"\0")
        return tokens[first : bisect_left(pieces, prefix + b"\xff" * 8, first)]

    @cached_property
    def by_piece(self) -> dict[bytes, int]:
        """The tokens by their bytes, without markers. If two tokens have the same bytes, the later one is kept."""
        piece = self.tokenizer.piece
        return {text: token for token in range(self.size) if token not in self.markers and (text := piece(token))}

    @cached_property
    def _sorted(self) -> tuple[list[bytes], NDArray[np.intp]]:
        pieces = sorted(self.by_piece)
        return pieces, np.array([self.by_piece[piece] for piece in pieces], np.intp)


def whole_characters(data: bytes) -> bytes:
    """Drops the last character if it still lacks some of its bytes."""
    for back, byte in enumerate(reversed(data[-3:]), 1):
        if byte & 0xC0 != 0x80:
            length = 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
            return data[:-back] if length > back else data
    return data
