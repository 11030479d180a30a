"""A grammar or a regular expression that a request gives, as a grammar for llguidance."""

import json
import re

from llguidance import regex_to_lark

from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.gbnf.lark import lark_of
from tokenleap.engine.gbnf.parser import is_gbnf
from tokenleap.engine.grammar_builder import MAX_CHARACTERS
from tokenleap.errors import OptionError

GIVEN = "@given"  # Our own rules refer to the given grammar by this name.
_START = '{"grammars": '


def lark_of_grammar(text: str, tokenizer: Tokenizer) -> str:
    _check("grammar", text)
    text = text.removeprefix("\ufeff")
    if is_gbnf(text):
        return lark_of(text, tokenizer)
    if "start" not in text:
        raise OptionError("the grammar is neither GBNF, which has `root ::= ...`, nor Lark, which has `start: ...`")
    if found := re.search(r"^ *[\w?!-]+ *\[[^\n:]*\b(stop|temperature) *=", text, re.MULTILINE):
        raise OptionError(f"the grammar has {found[1]}=, which is not supported; use the request's own field")
    return text


def lark_of_regex(pattern: str) -> str:
    _check("regex", pattern)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise OptionError("the regex ends in a backslash, which escapes nothing")
    return f"start: /{regex_to_lark(pattern, 'd')}/"


def joined(own: str, given: str) -> str:
    """The given text stays a grammar of its own, so that it can neither change our rules nor set triggers."""
    return json.dumps({"grammars": [{"lark_grammar": own}, {"name": GIVEN[1:], "lark_grammar": given}]})


def is_given(source: str) -> bool:
    return source.startswith(_START)


def _check(name: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise OptionError(f"the {name} has more than the limit of {MAX_CHARACTERS:,} characters")
    if not text:
        raise OptionError(f"the {name} is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise OptionError(f"the {name} is not valid Unicode at character {error.start}") from None
