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
    def __init__(self, source: str, tokenizer: Tokenizer, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._named_tokens = named_tokens

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """The conversation, up to the start of the assistant's answer."""
        try:
            defaults = {"messages": messages, "add_generation_prompt": True, **self._named_tokens}
            return self._template.render(defaults | variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise PromptError(f"the model's chat template rejected the messages: {first_line(error)}") from None

    def encode(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """Only the template's own special tokens are parsed: in a message, such text stays text."""
        tokenizer = self._tokenizer
        mark = secrets.token_hex(8)

        def hide(text: str) -> str:
            return tokenizer.special_pattern.sub(lambda match: match[0][0] + mark + match[0][1:], text)

        rendered = self.render(_map_strings(messages, hide), **_map_strings(variables, hide))
        if mark not in rendered:
            return tokenizer.encode(rendered)
        tokens = []
        for index, part in enumerate(tokenizer.special_pattern.split(rendered)):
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
    """Jinja's own filter escapes HTML and sorts keys; models are trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
