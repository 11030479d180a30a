"""Writes a grammar in llguidance's Lark dialect. Each method returns an expression for further rules to use."""

import json
from collections.abc import Iterable

from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.schemas.enforced import EnforcedSchema, Json
from tokenleap.errors import OptionError

MAX_CHARACTERS = 2_000_000
ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/"
# One layout, the one that models know best. Free white space lets a model idle, and leaves little to be forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarBuilder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._bodies: list[str] = []
        self._json_rules: dict[str, str] = {}
        self._size = 0

    def reserve(self) -> str:
        """The name of a rule that `define` will fill in, so that it can refer to itself."""
        self._bodies.append("")
        return f"r{len(self._bodies) - 1}"

    def define(self, name: str, body: str, attributes: str = "") -> str:
        self._size += len(body)
        if self._size > MAX_CHARACTERS:
            raise OptionError(f"the schemas make a grammar of more than the limit of {MAX_CHARACTERS:,} characters")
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
        """Text that fits the lexeme `text` and does not have the marker, and then `marker`."""
        plain, *rest = self._tokenizer.special_pattern.split(marker, maxsplit=1)
        if text != ANY_TEXT or rest:
            text = f"({text} & ~({ANY_TEXT} {json.dumps(marker, ensure_ascii=False)} {ANY_TEXT}))"
        head = self.rule(f"{text} {self.literal(plain)}", "[lazy]") if plain else self.rule(self.lexeme(text))
        return f"{head} {self.literal(''.join(rest))}" if rest else head

    def json(self, schema: EnforcedSchema, part: Json | None = None) -> str:
        """JSON that fits the schema, or a `part` of it."""
        source = json.dumps(schema.standalone(schema.root if part is None else part) | {"x-guidance": _LAYOUT})
        if source not in self._json_rules:
            self._json_rules[source] = self.rule(f"%json {source}")
        return self._json_rules[source]

    def lexeme(self, body: str) -> str:
        name = self.reserve().upper()
        return self.define(name, body)

    def headed(self, answer: str, reasoning: Reasoning | None) -> str:
        """An answer that is not a call, after the header that the model gives to one."""
        return f"{self.literal(reasoning.answer_header)} {answer}" if reasoning and reasoning.answer_header else answer

    def source(self, answer: str, reasoning: Reasoning | None) -> str:
        """The grammar of `answer`, which the model may precede with free reasoning."""
        if reasoning:
            space = "" if reasoning.answer_header else f"{_SPACE}?"
            thought = f"{self.until(reasoning.closer)} {space}"
            if not reasoning.begun:
                thought = f"({space} {self.literal(reasoning.opener)} {thought})?"
            answer = f"{thought} {self.rule(answer)}"
        return "\n".join([f"start: {answer}", *self._bodies])
