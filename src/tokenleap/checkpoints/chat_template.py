"""Renders a conversation with the model's own template, in Jinja's sandbox."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenleap.checkpoints import harmony
from tokenleap.checkpoints.reasoning import MARKERS
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.errors import PromptError, first_line

Message = Mapping[str, Any]
# These stay special in an assistant's text: templates find its reasoning by them, and some take calls only there.
_ASSISTANTS_TAGS = {
    *chain(*MARKERS),
    "<|channel>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<|tool_call|>",
    "<|/tool_call|>",
}


class TemplateError(PromptError):
    """What the template said. It may quote the messages."""


class ChatTemplate:
    """`named_tokens` holds the template variables for special tokens, such as `bos_token`."""

    def __init__(self, source: str, tokenizer: Tokenizer, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._named_tokens = named_tokens
        self.is_harmony = harmony.is_harmony(source)
        self._kept: dict[tuple[str, ...], bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A template that has been used holds compiled code, which cannot be sent to another process."""
        return ChatTemplate, (self.source, self._tokenizer, self._named_tokens)

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """The prompt's text, by default up to the start of the assistant's answer. `variables` go to the template.

        With `continue_final_message`, the text ends where the last message's content does.
        """
        if variables.pop("continue_final_message", False):
            end, last = secrets.token_hex(8), messages[-1]
            ended = [*messages[:-1], {**last, "content": last["content"] + end}]
            text, found, _ = self.render(ended, **variables | {"add_generation_prompt": False}).rpartition(end)
            if not found:
                raise PromptError("the model's chat template leaves out the last message, so it cannot be continued")
            return text
        defaults = {"add_generation_prompt": True, **self._named_tokens}
        if "enable_thinking" in variables and "enable_thinking" not in self.source:
            defaults["thinking"] = variables["enable_thinking"]  # Granite 3's name for it
        ending = ""
        if self.is_harmony and variables.get("enable_thinking") is False:
            defaults["reasoning_effort"] = "low"
            if variables.get("add_generation_prompt", True):
                ending = harmony.without_reasoning(may_call=bool(variables.get("tools")))
        try:
            return self._template.render({"messages": self._adapted(messages)} | defaults | variables) + ending
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the model's chat template rejected the messages: {first_line(error)}") from None

    def keeps(self, *roles: str) -> bool:
        """Whether it takes messages with these roles, in this order, and writes them all."""
        if roles not in self._kept:
            messages = [{"role": role, "content": f"message {index}"} for index, role in enumerate(roles)]
            try:
                self._kept[roles] = all(message["content"] in self.render(messages) for message in messages)
            except PromptError:
                self._kept[roles] = False
        return self._kept[roles]

    def encode(self, messages: Sequence[Message], /, **variables: Any) -> list[int]:
        """Renders and tokenises. Special tokens that the template writes are parsed; those in a message are not.

        To tell them apart, a random mark is put inside each special token of the input, and removed after rendering.
        """
        tokenizer, messages = self._tokenizer, self._adapted(messages)
        mark = secrets.token_hex(8)

        def mark_special(text: str, kept: Collection[str] = ()) -> str:
            return tokenizer.special_pattern.sub(lambda m: m[0] if m[0] in kept else m[0][0] + mark + m[0][1:], text)

        marked = _map_strings(messages, mark_special)
        for given, message in zip(messages, marked, strict=True):
            if given.get("role") == "assistant" and isinstance(given.get("content"), str):
                message["content"] = mark_special(given["content"], _ASSISTANTS_TAGS)
        rendered = self.render(marked, **_map_strings(variables, mark_special))
        if mark not in rendered:
            return tokenizer.encode(rendered)
        tokens = []
        for index, part in enumerate(tokenizer.special_pattern.split(rendered)):  # odd parts are special tokens
            tokens += tokenizer.encode(part) if index % 2 else tokenizer.encode_literal(part.replace(mark, ""))
        return tokens

    def _adapted(self, messages: Sequence[Message]) -> Sequence[Message]:
        return harmony.adapted(messages) if self.is_harmony else messages

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
        # The `generation` block marks the assistant's text for training, and renders as its body.
        source = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", self.source)
        return environment.from_string(re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", source))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys, unlike the text that models are trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
