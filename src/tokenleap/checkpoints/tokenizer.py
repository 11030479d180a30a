"""Text to tokens, and tokens to bytes."""

import json
import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

import tokenizers

from tokenleap.errors import PromptError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
BRACKETS = "<>[]|\uff5c◁▷"  # Control tokens are written with these. DeepSeek's bar is the full-width one.
# Gemma's vocabulary has tokens for these tags, which it learnt from web pages as ordinary text.
_HTML = re.compile(
    "</?(a|b|i|u|s|em|strong|su[bp]|code|h[1-6]|blockquote|table|caption|t(head|body|foot|[rhd])"
    "|html|body|img|span|[uo]l|li|div|iframe|footer)>"
)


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
        self.start_token = start_token  # This is BOS, or None if the model expects none before raw text.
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

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """The odd parts are control tokens, as from `control_pattern.split`. The even parts never yield one."""
        tokens = self.encode("".join(parts))
        meant = [self.control_ids[part] for part in parts[1::2]]
        if [token for token in tokens if token in self.control_tokens] == meant:
            return tokens
        return self._aliased.encode(parts)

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
    def control_tokens(self) -> frozenset[int]:
        """The special tokens, and the other added tokens that are tags, such as `<think>` in many vocabularies."""
        has_html = "<td>" in self._added.values()

        def is_tag(text: str) -> bool:
            return len(text) > 2 and any(each in text for each in BRACKETS) and not (has_html and _HTML.fullmatch(text))

        tags = (token for token, text in self._added.items() if is_tag(text) or token in self.end_tokens)
        return frozenset({*self._special.values(), *tags})

    @cached_property
    def control_ids(self) -> dict[str, int]:
        """The control tokens by their text."""
        return {self._added[token]: token for token in self.control_tokens}

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """Matches any control token's text, as a group."""
        return pattern_of(self.control_ids)

    @cached_property
    def _aliased(self) -> "_AliasedCore":
        return _AliasedCore(self.core, self.control_ids)

    @cached_property
    def _literal_core(self) -> tokenizers.Tokenizer:
        core = tokenizers.Tokenizer.from_str(self.core.to_str())
        core.encode_special_tokens = True
        return core


class _AliasedCore:
    """A tokenizer that knows the control tokens only by secret names, so that no text can spell one.

    Encoding the parts one by one would not do: a control token may take the white space beside it, and SentencePiece
    treats the start of a text differently from what follows a control token.
    """

    def __init__(self, core: tokenizers.Tokenizer, control_ids: dict[str, int]) -> None:
        secret = secrets.token_hex(16)
        self._aliases = {text: f"<{secret}{token}>" for text, token in control_ids.items()}
        self._core = tokenizers.Tokenizer(core.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(core, step) is not None:
                setattr(self._core, step, getattr(core, step))
        added = {
            token: tokenizers.AddedToken(
                self._aliases.get(entry.content, entry.content),
                single_word=entry.single_word,
                lstrip=entry.lstrip,
                rstrip=entry.rstrip,
                normalized=entry.normalized and entry.content not in self._aliases,
            )
            for token, entry in core.get_added_tokens_decoder().items()
        }
        self._core.add_tokens(list(added.values()))
        self._by_alias = {self._aliases[text]: [token] for text, token in control_ids.items()}
        self._by_id = {
            self._core.token_to_id(entry.content): [token]
            for token, entry in added.items()
            if entry.content not in self._by_alias
        }
        # The vocabulary proper may hold a control token too, and reach it by merges. It is then spelt out. A unigram
        # model's unknown token keeps the spelling of what it stands for, and so stays.
        self._spelt_out: dict[str, list[int]] = {}
        for text, token in control_ids.items():
            if core.model.token_to_id(text) == token and text != getattr(core.model, "unk_token", None):
                self._spelt_out[text] = [piece.id for character in text for piece in core.model.tokenize(character)]

    def encode(self, parts: Sequence[str]) -> list[int]:
        text = "".join(self._aliases[part] if index % 2 else part for index, part in enumerate(parts))
        found = self._core.encode(text, add_special_tokens=False)
        return [
            original
            for token, spelling in zip(found.ids, found.tokens, strict=True)
            for original in self._by_alias.get(spelling.strip())
            or self._spelt_out.get(spelling)
            or self._by_id.get(token, [token])
        ]


def pattern_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, as a group. It branches like a trie, since there may be thousands of them."""

    def branches(ordered: list[str]) -> str:
        start = commonprefix(ordered)  # noqa: RUF071 (these are not paths)
        rests = [text[len(start) :] for text in ordered if text != start]
        if not rests:
            return re.escape(start)
        choices = "|".join(branches(list(group)) for _, group in groupby(rests, lambda text: text[0]))
        return f"{re.escape(start)}(?:{choices}){'?' * (start in ordered)}"

    ordered = sorted(set(texts) - {""})
    return re.compile(f"({branches(ordered) if ordered else '(?!)'})")


def _encode(core: tokenizers.Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the prompt is not valid Unicode at character {error.start}; save it as UTF-8") from None
    return list(core.encode(text, add_special_tokens=False).ids)
