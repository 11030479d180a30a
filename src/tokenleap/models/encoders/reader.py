"""Turns texts, token ids and pairs into what an encoder reads, within its maximum length."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.embedding_settings import EmbeddingSettings
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.checks import shown
from tokenleap.errors import CheckpointError, OptionError, PromptError
from tokenleap.models.encoders.framing import SpecialTokens

_CHARACTERS_PER_TOKEN = 16  # Ordinary text has far fewer.
_SETTLED = 256  # What follows a text changes none of its tokens before this many last ones.


class TooLongError(PromptError):
    """Its message names no remedy, since each front end has its own word for cutting."""


class TokenizedText(NamedTuple):
    tokens: NDArray[np.int32]
    truncated: bool = False
    first_pooled: int = 0  # Pooling leaves out the tokens before this one.
    num_second: int = 0  # This many of the last tokens have the type 1.


class _Start(NamedTuple):
    """All of a text, or a start of it that is already far too long."""

    text: str
    tokens: list[int]
    is_whole: bool


class TextReader:
    """Whatever a text says stays text: only a prompt can spell a special token. `label` names a text in errors."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        special: SpecialTokens,
        template: ChatTemplate | None,
        settings: EmbeddingSettings,
        vocab_size: int,
    ) -> None:
        assert settings.max_tokens
        self._tokenizer, self._special, self._template, self._settings = tokenizer, special, template, settings
        self._limit, self._vocab_size = settings.max_tokens, vocab_size
        if self._limit <= len(special.before + special.between + special.after):
            raise CheckpointError(f"the model's maximum length is {self._limit} tokens, which leaves none for a text")

    def text(self, text: str, prompt: str, truncate: bool, label: str) -> TokenizedText:
        before, after = self._special.before, self._special.after
        start, room = self._start(text, label, prompt), self._limit - len(before) - len(after)
        length = len(before) + len(start.tokens) + len(after)
        truncated = self._is_cut(length, start.is_whole, truncate, f"{label}, with its prompt," if prompt else label)
        tokens = self._array(before + start.tokens[:room] + after, label)
        if not prompt or (self._settings.pools_prompt and not truncated):
            return TokenizedText(tokens, truncated)
        num_prompt = len(self._start("", "the prompt", prompt).tokens)
        if truncated and num_prompt >= room:
            raise PromptError(
                f"the prompt leaves no room for a text, of the {self._limit:,} tokens that the model reads"
            )
        return TokenizedText(tokens, truncated, 0 if self._settings.pools_prompt else len(before) + num_prompt)

    def all_tokens(self, text: str, prompt: str) -> list[int]:
        return self._special.before + self._start(text, "the text", prompt, whole=True).tokens + self._special.after

    def ids(self, ids: Sequence[int], truncate: bool, label: str) -> TokenizedText:
        """The ids are taken as they are. Cutting keeps the special tokens that end them."""
        if truncated := self._is_cut(len(ids), True, truncate, label):
            after = self._special.after
            end = after if list(ids[len(ids) - len(after) :]) == after else []
            ids = [*ids[: self._limit - len(end)], *end]
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, int | np.integer):
                raise PromptError(f"{label} must be a string or a list of token ids, and it holds {shown(token)}")
            if not 0 <= token < self._vocab_size:
                raise PromptError(
                    f"{label} has the token id {shown(token)}, and this model's are 0 to {self._vocab_size - 1}; "
                    "ids from another model's tokenizer mean nothing to it, so send the text"
                )
        return TokenizedText(self._array(ids, label), truncated)

    def pairs(self, query: str, texts: Sequence[str], prompt: str, truncate: bool) -> list[TokenizedText]:
        if self._template:
            return self._through(self._template, query, texts, prompt, truncate)
        before, after, between, second_type = self._special
        first, room, tokenized = (
            self._start(query, "the query", prompt),
            self._limit - len(before + between + after),
            [],
        )
        for index, text in enumerate(texts):
            second, label = self._start(text, f"text {index}"), f"text {index}, with the query,"
            length = self._limit - room + len(first.tokens) + len(second.tokens)
            truncated = self._is_cut(length, first.is_whole and second.is_whole, truncate, label)
            one, two = _shares(len(first.tokens), len(second.tokens), room)
            tokens = before + first.tokens[:one] + between + second.tokens[:two] + after
            tokenized.append(TokenizedText(self._array(tokens, label), truncated, 0, second_type * (two + len(after))))
        return tokenized

    def _through(
        self, template: ChatTemplate, query: str, texts: Sequence[str], prompt: str, truncate: bool
    ) -> list[TokenizedText]:
        """Cutting shortens the document and keeps the template's end, where the model gives its answer."""
        variables = {"add_generation_prompt": False, **self._settings.template_variables}
        asked, instruction = self._start(query, "the query"), self._start(prompt, "the prompt").text

        def encode(document: str, system: str = instruction) -> list[int]:
            roles = [("system", system)] * bool(system) + [("query", asked.text), ("document", document)]
            return template.encode([{"role": role, "content": content} for role, content in roles], **variables)

        one, other = encode("a"), encode("0")
        if len(one) > self._limit:
            raise PromptError(
                f"the query leaves no room for a text, of the {self._limit:,} tokens that the model reads"
            )
        if prompt != self._settings.default_prompt and prompt and one == encode("a", "?" + instruction):
            raise OptionError("this model's template has no place for a prompt")
        end, tokenized = list(commonprefix([one[::-1], other[::-1]]))[::-1], []  # noqa: RUF071 (these are not paths)
        for index, text in enumerate(texts):
            document, label = self._start(text, f"text {index}"), f"text {index}, with the query,"
            tokens = encode(document.text)
            if truncated := self._is_cut(len(tokens), document.is_whole, truncate, label):
                tokens = tokens[: self._limit - len(end)] + end
            tokenized.append(TokenizedText(self._array(tokens, label), truncated))
        return tokenized

    def _start(self, text: str, label: str, prompt: str = "", *, whole: bool = False) -> _Start:
        """A huge text costs no more than a long one, since only as much is tokenised as could be read."""
        if not isinstance(text, str):
            raise PromptError(f"{label} must be a string, not {shown(text)}")
        enough = self._limit + _SETTLED
        if len(prompt) > enough * _CHARACTERS_PER_TOKEN:
            raise PromptError(f"the prompt has {len(prompt):,} characters, and the model reads {self._limit:,} tokens")
        size = len(text) if whole else enough * _CHARACTERS_PER_TOKEN
        while True:
            start = text[:size].lower() if self._settings.lower_case else text[:size]
            try:
                start.encode()
            except UnicodeEncodeError as error:
                raise PromptError(f"{label} is not valid Unicode at character {error.start}") from None
            parts = self._tokenizer.control_pattern.split(prompt) if prompt else [""]
            if self._settings.lower_case:
                parts[::2] = [part.lower() for part in parts[::2]]
            tokens = self._tokenizer.encode_parts([*parts[:-1], parts[-1] + start])
            if size >= len(text) or len(tokens) > enough:
                return _Start(start, tokens, size >= len(text))
            size *= 4

    def _is_cut(self, length: int, is_whole: bool, truncate: bool, label: str) -> bool:
        if length > self._limit and not truncate:
            count = f"{length:,}" if is_whole else f"over {length - _SETTLED:,}"
            raise TooLongError(f"{label} has {count} tokens, and the model reads at most {self._limit:,}")
        return length > self._limit

    def _array(self, tokens: Sequence[int], label: str) -> NDArray[np.int32]:
        array = np.array(tokens, np.int32)
        if not array.size:
            raise PromptError(f"{label} is empty")
        if array.max() >= self._vocab_size:
            raise CheckpointError(f"the tokenizer gave the token {array.max()}, for which the model has no embedding")
        return array


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps. The longer is cut first, and gets the odd token if both are."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
