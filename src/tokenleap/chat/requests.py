"""What a client asks for, in whichever protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenleap.chat.tool_formats.base import Schema
from tokenleap.chat.tools import NO_TOOLS, ToolSet
from tokenleap.checkpoints.chat_template import Message
from tokenleap.errors import OptionError
from tokenleap.prefix_cache.keys import OWNER, Sender


@dataclass(frozen=True)
class AnswerOptions:
    max_tokens: int | None = None  # None is the model's preset or else no limit, and 0 only reads the prompt.
    sampling: Mapping[str, Any] = field(default_factory=dict)  # These fields of `Sampling` replace the model's.
    stops: Sequence[str] = ()
    n: int = 1
    bias: Mapping[int, float] = field(default_factory=dict)
    num_top_logprobs: int | None = None  # It is None if no log-probabilities are wanted.
    prediction: str = ""
    drafting: bool = True
    schema: Schema | None = None
    strict_schema: bool = False  # What cannot be enforced of the schema is refused, and not only named.
    sender: Sender = OWNER
    grammar: str | None = None  # It is in GBNF or Lark.
    regex: str | None = None
    reasoning_budget: int | None = None  # The reasoning is closed after this many tokens.

    @property
    def constraint(self) -> str | None:
        """The name of the field that binds the whole answer, if one does."""
        given = [name for name in ("schema", "grammar", "regex") if getattr(self, name) is not None]
        if len(given) > 1:
            raise OptionError(f"an answer cannot be bound to both a {given[0]} and a {given[1]}; give one of them")
        return given[0] if given else None


@dataclass(frozen=True)
class ChatRequest:
    """`messages` has the shape that `chat/messages.py` describes."""

    messages: Sequence[Message]
    options: AnswerOptions = AnswerOptions()
    tools: ToolSet = NO_TOOLS
    think: bool | None = None  # None leaves reasoning as the template has it.
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    effort: str | None = None  # It is the level of reasoning, for a model that has levels.


@dataclass(frozen=True)
class Infill:
    """The text to write goes between `prefix` and `suffix`. `files` are others to read first, as names and texts."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class TextRequest:
    prompts: Sequence[str | list[int] | Infill]
    options: AnswerOptions = AnswerOptions()
    score_prompts: bool = False  # Their tokens get log-probabilities too.
