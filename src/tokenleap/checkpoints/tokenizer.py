"""Text to tokens, and tokens to bytes."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from tokenleap.errors import PromptError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class _ByteLevelAlphabet(dict[int, str]):
    """A table for `str.translate`, from a character of a byte-level vocabulary to its byte as a Latin-1 character.

    A printable byte is written as itself, and the others, in order, as the characters from U+0100 on.
    """

    def __init__(self) -> None:
        printable = [byte for byte in range(256) if byte > 32 and chr(byte).isprintable()]
        others = [byte for byte in range(256) if byte not in printable]
        super().__init__({byte: chr(byte) for byte in printable} | dict(enumerate(map(chr, others), 256)))

    def __missing__(self, code_point: int) -> str:
        return chr(code_point).encode().decode("latin-1")


_BYTE_LEVEL = _ByteLevelAlphabet()


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, the `core`, and turns off its truncation and padding. It is thread-safe."""

    def __init__(self, core: tokenizers.Tokenizer, start_token: int | None, end_tokens: Iterable[int]) -> None:
        core.no_truncation()
        core.no_padding()
        self.core = core
        self.start_token = start_token  # BOS, or None if the model expects none before raw text
        self.end_tokens = frozenset(end_tokens)
        added = core.get_added_tokens_decoder()
        self._added: dict[int, str] = {token: entry.content for token, entry in added.items()}
        self._special: dict[str, int] = {entry.content: token for token, entry in added.items() if entry.special}
        self._byte_level = core.decoder is not None and "ByteLevel" in json.dumps(
            json.loads(core.decoder.__getstate__())
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets it without its cached tables."""
        return Tokenizer, (self.core, self.start_token, self.end_tokens)

    def encode(self, text: str) -> list[int]:
        """Parses special tokens in the text, and adds none."""
        return _encode(self.core, text)

    def encode_raw(self, text: str) -> list[int]:
        """Like `encode`, with the model's start token in front unless the text begins with it."""
        tokens = self.encode(text)
        return tokens if self.start_token is None or tokens[:1] == [self.start_token] else [self.start_token, *tokens]

    def encode_literal(self, text: str) -> list[int]:
        """Treats special tokens in the text as ordinary text."""
        return _encode(self._literal_core, text)

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. An id that only pads the embedding has none."""
        if token in self._added:
            return self._added[token].encode()
        spelling: str = self.core.id_to_token(token) or ""
        if self._byte_level:
            return spelling.translate(_BYTE_LEVEL).encode("latin-1")
        byte = _BYTE_TOKEN.fullmatch(spelling)
        return bytes.fromhex(byte[1]) if byte else spelling.replace("▁", " ").encode()

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.core.get_vocab())

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Matches any special token's text, as a group."""
        longest_first = sorted(self._special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _literal_core(self) -> tokenizers.Tokenizer:
        core = tokenizers.Tokenizer.from_str(self.core.to_str())
        core.encode_special_tokens = True
        return core


def _encode(core: tokenizers.Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the prompt is not valid Unicode at character {error.start}; save it as UTF-8") from None
    return list(core.encode(text, add_special_tokens=False).ids)
