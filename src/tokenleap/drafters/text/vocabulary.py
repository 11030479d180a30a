"""A tokenizer seen as bytes, for stretches of text that may begin or end anywhere, even inside a character."""

import re
from functools import cached_property, lru_cache

from tokenleap.checkpoints.tokenizer import Tokenizer

_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")  # `surrogateescape` decodes stray bytes to this range.
# No tokenizer joins a space to what is before it, or most punctuation to a letter or a digit before it.
_CHUNK_START = re.compile(rb"(?<=[!-~])(?= )|(?<=[A-Za-z0-9])(?=[\n,.:;!?()\[\]*\"])")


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
        self._model = tokenizer.core.model
        marks = {mark: tokenizer.core.token_to_id(mark) for mark in "Ġ▁"}  # A space is written as one of these.
        self._space = next((mark for mark, token in marks.items() if token and self.piece(token) == b" "), "")

    def encode(self, data: bytes, known: dict[bytes, list[int]]) -> list[int]:
        """Tokens that spell exactly `data`, but for any byte that the vocabulary cannot spell.

        Between two passes the tokenizer takes a tenth of a millisecond to start, so it gets only the chunks that are
        neither a plain token nor `known`. Those are added to `known`. Each request has its own, or the time that this
        takes would tell of another's text.
        """
        tokens: list[int] = []
        for chunk in _CHUNK_START.split(data):
            if chunk not in known:
                known[chunk] = self._encode_chunk(chunk)
            tokens += known[chunk]
        return tokens

    def _encode_chunk(self, data: bytes) -> list[int]:
        is_word = data[:1] == b" " and data[1:].isalpha() and (data[2:].islower() or len(data) == 2)
        if (is_word or len(data) == 1) and data in self.by_piece:
            return [self.by_piece[data]]
        if is_word and self._space:  # No tokenizer splits such a word before it looks for merges.
            tokens = [each.id for each in self._model.tokenize(self._space + data[1:].decode())]
            if self.spell(tokens) == data:
                return tokens
        return self._tokenize(data)

    def _tokenize(self, data: bytes) -> list[int]:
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

    @cached_property
    def by_piece(self) -> dict[bytes, int]:
        """The tokens by their bytes, without markers. If two tokens have the same bytes, the later one is kept."""
        piece = self.tokenizer.piece
        return {text: token for token in range(self.size) if token not in self.markers and (text := piece(token))}


def whole_characters(data: bytes) -> bytes:
    """Drops the last character if it still lacks some of its bytes."""
    if data.isascii():
        return data
    for back, byte in enumerate(reversed(data[-3:]), 1):
        if byte & 0xC0 != 0x80:
            length = 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
            return data[:-back] if length > back else data
    return data
