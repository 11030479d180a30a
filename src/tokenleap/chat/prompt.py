"""Encodes a conversation with its tools. The result also gives the answer's grammar and a parser for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenleap.chat.grammar import answer_grammar
from tokenleap.chat.messages import with_calls_as_text, with_tool_instructions
from tokenleap.chat.parser import OutputParser
from tokenleap.chat.tool_formats.base import Schema, ToolFormat
from tokenleap.chat.tool_formats.detection import detect_tool_support
from tokenleap.chat.tools import NO_TOOLS, ToolSet
from tokenleap.checkpoints.chat_template import Message
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.input_processor import EncodedPrompt, InputProcessor
from tokenleap.engine.prompts import checked_messages
from tokenleap.errors import PromptError


@dataclass(frozen=True)
class ChatPrompt:
    """Give `encoded` and `grammar()` to `InputProcessor.request`, and the text of each step to a `new_parser()`."""

    encoded: EncodedPrompt
    tools: ToolSet
    tool_format: ToolFormat
    tokenizer: Tokenizer

    def grammar(self, schema: Schema | None = None) -> str | None:
        """None if the answer is unconstrained. `schema` binds an answer with no call."""
        return answer_grammar(self.tokenizer, schema, self.encoded.reasoning, self.tools, self.tool_format)

    def new_parser(self) -> OutputParser:
        return OutputParser(self.encoded.reasoning, self.tools, self.tool_format)


def encode_chat(
    processor: InputProcessor, messages: Sequence[Message], tools: ToolSet = NO_TOOLS, think: bool | None = None
) -> ChatPrompt:
    """`think` switches the template's reasoning on or off; None keeps its default. `messages` is not changed."""
    if not messages:
        raise PromptError("the conversation has no messages")
    messages, target = checked_messages(messages), processor.target
    support = detect_tool_support(target.template.source if target.template else "")
    if not support.renders_calls:
        messages = with_calls_as_text(messages)

    variables: dict[str, Any] = {}
    if tools and support.tools_variable == "tools":
        variables["tools"] = [{"type": "function", "function": tool.definition} for tool in tools.tools]
    elif tools and support.tools_variable == "xml_tools":
        variables["xml_tools"] = [tool.definition for tool in tools.tools]
    elif tools:
        messages = with_tool_instructions(messages, tools.tools)
    return ChatPrompt(processor.encode(messages, think, **variables), tools, support.format, target.tokenizer)
