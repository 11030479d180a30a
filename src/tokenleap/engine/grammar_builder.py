"""Writes a grammar in llguidance's Lark dialect. Each method returns an expression for further rules to use."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.errors import OptionError, first_line

ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/"
# One layout, the one that models know best. Free white space lets a model idle, and leaves little to be forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarBuilder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._bodies: list[str] = []

    def reserve(self) -> str:
        """The name of a rule that `define` will fill in, so that it can refer to itself."""
        self._bodies.append("")
        return f"r{len(self._bodies) - 1}"

    def define(self, name: str, body: str, attributes: str = "") -> str:
        self._bodies[int(name[1:])] = f"{name}{attributes}: {body}"
        return name

    def rule(self, body: str, attributes: str = "") -> str:
        return self.define(self.reserve(), body, attributes)

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        """Special tokens in the text stand for themselves."""
        tokenizer = self._tokenizer
        parts = enumerate(tokenizer.special_pattern.split(text))
        spelt = [
            f"<[{tokenizer.vocabulary[p]}]>" if i % 2 else json.dumps(p, ensure_ascii=False) for i, p in parts if p
        ]
        return " ".join(spelt) or '""'

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text, and then the first `marker`."""
        plain, *rest = self._tokenizer.special_pattern.split(marker, maxsplit=1)
        head = self.rule(f"{text} {self.literal(plain)}", "[lazy]") if plain else self.rule(text)
        return f"{head} {self.literal(''.join(rest))}" if rest else head

    def json(self, schema: object) -> str:
        if not isinstance(schema, Mapping):
            raise OptionError(f"a schema must be a JSON Schema object, not {schema!r:.80}")
        laid_out: dict[str, Any] = {**schema, "x-guidance": _LAYOUT}
        try:
            return self.rule(f"%json {json.dumps(laid_out, allow_nan=False)}")
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(f"the schema is not JSON: {first_line(error)}") from None

    def source(self, answer: str, reasoning: Reasoning | None) -> str:
        """The grammar of `answer`, which the model may precede with free reasoning."""
        if reasoning:
            thought = f"{self.until(reasoning.closer)} {_SPACE}?"
            if not reasoning.begun:
                thought = f"({_SPACE}? {self.literal(reasoning.opener)} {thought})?"
            answer = f"{thought} {self.rule(answer)}"
        return "\n".join([f"start: {answer}", *self._bodies])
