"""Writes a grammar in llguidance's Lark dialect. Each method returns an expression for further rules to use."""

import json
from collections.abc import Iterable

from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.schemas.enforced import EnforcedSchema, Json
from tokenleap.engine.triggers import Triggers
from tokenleap.errors import OptionError

MAX_CHARACTERS = 2_000_000
ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/"
# JSON has the one layout that models know best. Free white space lets a model idle, and leaves little to be forced.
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
        spelt = [f"<[{tokenizer.vocabulary[part]}]>" if i % 2 else quoted(part) for i, part in parts if part]
        return " ".join(spelt) or '""'

    def end_token(self) -> str:
        return self.either([f"<[{token}]>" for token in sorted(self._tokenizer.end_tokens)] or ['""'])

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text that fits the lexeme `text` and does not have the marker, and then `marker`."""
        plain, *rest = self._tokenizer.special_pattern.split(marker, maxsplit=1)
        if text != ANY_TEXT or rest:
            text = f"({text} & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT}))"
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
                # White space must not commit the model to reasoning, nor may a "<" where the opener is one token.
                token = self._tokenizer.vocabulary.get(reasoning.opener)
                thought = f"{space} ({self.literal(reasoning.opener) if token is None else f'<[{token}]>'} {thought})?"
            answer = f"{thought} {self.rule(answer)}"
        return "\n".join([f"start: {answer}", *self._bodies])

    def triggered_source(self, part: str, triggers: Triggers) -> str:
        """The grammar of a part of the answer. The token that completes the part may go on beyond it."""
        source = self.source(f"{self.rule(part)} {ANY_TEXT}", None)
        if not self._json_rules:
            # llguidance would allow only the tokenizer's own spelling of bytes that are forced.
            source = f'%llguidance {{"no_forcing": true}}\n{source}'
        return triggers.added_to(source)


def quoted(text: str) -> str:
    """Writes text as a string of the grammar, in which a special token is only its characters."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
