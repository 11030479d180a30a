"""The bodies of /tokenize and /detokenize."""

from typing import ClassVar

from pydantic import AliasChoices, Field, StrictInt

from tokenleap.server.errors import ApiError
from tokenleap.server.protocol import Json, Listed, QueryBody, Served

_MAX_LENGTH = 1 << 18  # The tokenizer holds up other threads while it works on this many characters or tokens.


class TokenizeBody(QueryBody):
    harmless: ClassVar[tuple[str, ...]] = ("model",)
    content: str = Field(max_length=_MAX_LENGTH, validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(default=False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False

    def reply(self, served: Served) -> Json:
        tokenizer = served.model.tokenizer
        tokens = (tokenizer.encode if self.parse_special else tokenizer.encode_literal)(self.content)
        if self.add_special and tokens[:1] != (start := tokenizer.encode_raw("")):
            tokens = start + tokens
        if not self.with_pieces:
            return {"tokens": tokens}
        return {"tokens": [{"id": token, "piece": _text_or_bytes(tokenizer.piece(token))} for token in tokens]}


class DetokenizeBody(QueryBody):
    harmless: ClassVar[tuple[str, ...]] = ("model",)
    tokens: Listed[StrictInt] = Field(max_length=_MAX_LENGTH)

    def reply(self, served: Served) -> Json:
        target = served.model
        if not all(0 <= token < target.vocab_size for token in self.tokens):
            raise ApiError(f"tokens must run from 0 to {target.vocab_size - 1}", "tokens")
        return {"content": target.tokenizer.decode(self.tokens)}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
