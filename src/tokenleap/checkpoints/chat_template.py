"""Renders a conversation with the model's own template, in Jinja's sandbox."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.errors import PromptError, first_line

Message = Mapping[str, Any]


class ChatTemplate:
    """`named_tokens` holds the template variables for special tokens, such as `bos_token`."""

    def __init__(self, source: str, tokenizer: Tokenizer, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._named_tokens = named_tokens

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """The prompt's text, by default up to the start of the assistant's answer. `variables` go to the template."""
        try:
            defaults = {"messages": messages, "add_generation_prompt": True, **self._named_tokens}
            return self._template.render(defaults | variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise PromptError(f"the model's chat template rejected the messages: {first_line(error)}") from None

    def encode(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """Renders and tokenises. Special tokens that the template writes are parsed; those in a message are not.

        To tell them apart, a random mark is put inside each special token of the input, and removed after rendering.
        """
        tokenizer = self._tokenizer
        mark = secrets.token_hex(8)

        def mark_special(text: str) -> str:
            return tokenizer.special_pattern.sub(lambda match: match[0][0] + mark + match[0][1:], text)

        rendered = self.render(_map_strings(messages, mark_special), **_map_strings(variables, mark_special))
        if mark not in rendered:
            return tokenizer.encode(rendered)
        tokens = []
        for index, part in enumerate(tokenizer.special_pattern.split(rendered)):  # odd parts are special tokens
            tokens += tokenizer.encode(part) if index % 2 else tokenizer.encode_literal(part.replace(mark, ""))
        return tokens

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
