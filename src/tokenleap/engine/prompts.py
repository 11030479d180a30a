"""Checks what a caller asks for, and turns its prompt into tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from tokenleap.backends.cache import common_prefix
from tokenleap.checkpoints.chat_template import ChatTemplate, Message
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.checks import shown
from tokenleap.engine.sampling import Sampling, published_sampling
from tokenleap.errors import OptionError, PromptError
from tokenleap.models.loading import Model

Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]
_SLICE = 1 << 15  # characters


class ContextError(PromptError):
    """The prompt leaves no room for an answer."""


@dataclass(frozen=True)
class TextModel:
    """A model without its weights: all that making a request and reading its answer need."""

    name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    sampling: Sampling  # what its makers recommend

    @classmethod
    def of(cls, model: Model) -> "TextModel":
        sampling = published_sampling(model.checkpoint.published_sampling())
        return cls(model.name, model.tokenizer, model.template, model.network.vocab_size, sampling)


def encode_prompt(model: TextModel, prompt: Prompt, context: int, /, **template_variables: Any) -> list[int]:
    items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if not isinstance(items, str | list | tuple):
        raise PromptError(
            f"a prompt is a string, a list of messages or a list of token ids, not {type(prompt).__name__}"
        )
    if isinstance(items, str):
        refuse_if_huge(model, items, context)
        tokens = model.tokenizer.encode_raw(items) if items else []
    elif all(isinstance(item, Integral) and not isinstance(item, bool) for item in items):
        tokens = [int(item) for item in items]
    elif model.template is None:
        raise PromptError(f"{model.name} has no chat template; give it raw text (--raw on the command line)")
    else:
        messages = checked_messages(items)
        refuse_if_huge(model, model.template.render(messages, **template_variables), context)
        try:
            tokens = model.template.encode(messages, **template_variables)
        except RecursionError:
            raise PromptError("a message or a tool is nested too deeply") from None

    if not tokens:
        raise PromptError("the prompt is empty")
    if len(tokens) >= context:
        raise _too_long(f"{len(tokens):,}", context)
    size = model.vocab_size
    if stray := [token for token in tokens if not 0 <= token < size]:
        raise PromptError(f"the prompt has the token id {shown(stray[0])}, but the model's run from 0 to {size - 1}")
    return tokens


def refuse_if_huge(model: TextModel, text: str, context: int) -> None:
    """Tokenising megabytes at once takes a gigabyte of memory, and holds up every other thread for seconds."""
    count = 0
    for end in range(_SLICE, len(text), _SLICE):
        count += len(model.tokenizer.encode(text[end - _SLICE : end]))
        if count > 2 * context:
            raise _too_long(f"about {count * len(text) // end:,}", context)


def _too_long(count: str, context: int) -> ContextError:
    return ContextError(
        f"the prompt has {count} tokens, and a context of {context:,} must also hold the answer; "
        "shorten it or raise context"
    )


def resume_points(model: TextModel, prompt: Prompt, tokens: list[int], /, **template_variables: Any) -> dict[int, bool]:
    """Where later prompts are likely to part from this one, and whether many different ones are.

    Other conversations part where the user first speaks, and an edit at the last message. The next turn parts where the
    answer's header begins, which a thinking template writes differently once the turn is over. The same prompt, asked
    again, parts before its last token.
    """
    points = {len(tokens) - 1: False}
    items: Any = prompt
    if (template := model.template) and isinstance(items[0], Mapping):
        messages = checked_messages(items)

        def shared_with(others: list[Message]) -> int:
            try:
                encoded = template.encode(others, **template_variables | {"add_generation_prompt": False})
            except PromptError:  # a template may refuse any conversation
                return 0
            return common_prefix(encoded, tokens[:-1])

        def start_of(index: int) -> int:
            other = "B" if messages[index]["content"].startswith("A") else "A"
            return shared_with([*messages[:index], {**messages[index], "content": other}])

        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        points |= {shared_with(messages): False, start_of(len(messages) - 1): False, start_of(first): True}
    return {length: lasting for length, lasting in points.items() if length}


def checked_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(item, str) and item for item in stops):
        raise OptionError(f"stop must be a string or a list of strings, none of them empty, not {shown(stop)}")
    return list(stops)


def checked_messages(messages: Sequence[object]) -> list[Message]:
    """With each content as one string."""
    return [_checked_message(index, message) for index, message in enumerate(messages)]


def _checked_message(index: int, message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(
            f'message {index} should look like {{"role": "user", "content": "..."}}, not {shown(message)}'
        )
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise PromptError(f"message {index} has a part that is not text; only text is supported")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise PromptError(f"the content of message {index} should be text, not {shown(content)}")
    return {**message, "content": content or ""}
