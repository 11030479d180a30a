"""The body of a request for a message, or for the count of its tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from tokenleap.chat.answer import Answer
from tokenleap.chat.messages import assistant_message, tool_call_entry
from tokenleap.chat.preparation import prompt_tokens
from tokenleap.chat.requests import ChatRequest
from tokenleap.chat.tools import NO_TOOLS, ToolSet
from tokenleap.server.anthropic.writer import MessageWriter
from tokenleap.server.protocol import Item, Json, QueryBody, Served, Settings, Writer
from tokenleap.server.sampling_fields import SampledBody
from tokenleap.server.tool_fields import MAX_TOOLS, Function, read_tools

# Claude Code opens its system prompt with this line. It changes with every request, so no prefix would ever be found.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")


def _blocks(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else [] if isinstance(given, dict) else given


class Block(Item):
    """Its `type` says which fields count. Blocks of hosted tools are passed over."""

    type: str = "text"
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    tool_name: str = ""
    content: Annotated[list["Block"], BeforeValidator(_blocks)] = []
    is_error: bool = False

    @field_validator("type")
    @classmethod
    def _only_text(cls, kind: str) -> str:
        if kind in ("image", "document", "container_upload"):
            raise ValueError(f"is {kind}; only text is supported")
        return kind


def _message_blocks(given: Any) -> Any:
    return _blocks(given) if isinstance(given, str) else given


_Blocks = Annotated[list[Block], BeforeValidator(_message_blocks, str | list[Block])]


class Message(Item):
    role: Literal["user", "assistant", "system"]
    content: _Blocks

    def for_chat(self) -> list[Json]:
        """The results of tools are messages of their own."""
        text = _text(self.content)
        if self.role == "assistant":
            calls = [tool_call_entry(b.id, b.name, b.input) for b in self.content if b.type == "tool_use"]
            return [assistant_message(text, "".join(block.thinking for block in self.content), calls)]
        results = [
            {"role": "tool", "tool_call_id": b.tool_use_id, "content": "Error: " * b.is_error + _text(b.content)}
            for b in self.content
            if b.type == "tool_result"
        ]
        return [*results, {"role": self.role, "content": text}] if text or not results else results


class MessageTool(Function):
    """One of another `type` is hosted or defined by Anthropic, and is passed over."""

    type: str = "custom"
    parameters: Json = Field(default={}, alias="input_schema")


class MessageToolChoice(Item):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Settings):
    harmless: ClassVar[tuple[str, ...]] = ("display",)
    type: str = Field(default="disabled", description="Any other type switches reasoning on.")


class OutputFormat(Item):
    type: Literal["json_schema"] = "json_schema"
    json_schema: Json = Field(alias="schema")


class OutputConfig(Settings):
    format: OutputFormat | None = None


class MessageBody(SampledBody):
    refused: ClassVar[tuple[str, ...]] = (*SampledBody.refused, "response_format")

    messages: list[Message] = Field(min_length=1)
    system: _Blocks = []
    tools: list[MessageTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: MessageToolChoice = MessageToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def ignored(self, path: str = "") -> Iterator[str]:
        yield from super().ignored(path)
        yield from (f"tools.{tool.type:.64}" for tool in self.tools if tool.type != "custom")

    def request(self, served: Served) -> ChatRequest:
        system = "\n\n".join(filter(None, (_BILLING_LINE.sub("", block.text) for block in self.system)))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [each for message in self.messages for each in message.for_chat()]
        form = self.output_config.format or self.output_format
        options = self.options(schema=form and form.json_schema)
        begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return ChatRequest(messages, options, self._tool_set(), self.thinking.type != "disabled", begun)

    def writer(self, answers: Sequence[Answer], served: Served) -> Writer:
        return MessageWriter(answers, served)

    def _tool_set(self) -> ToolSet:
        tools = read_tools((f"tools[{i}]", tool) for i, tool in enumerate(self.tools) if tool.type == "custom")
        choice = self.tool_choice
        if choice.type == "none":
            return NO_TOOLS
        forced = choice.name if choice.type == "tool" else None
        return ToolSet(tools, choice.type == "any", forced, not choice.disable_parallel_tool_use)


def _text(blocks: Sequence[Block]) -> str:
    return "".join(b.text + b.tool_name + (_text(b.content) if b.type == "search_result" else "") for b in blocks)


class CountTokensBody(MessageBody, QueryBody):
    def reply(self, served: Served) -> Json:
        """An agent asks in order to learn whether it must compact, so a prompt may be longer than the context."""
        roomy = replace(served.model, context=4 * served.model.context)
        return {"input_tokens": len(prompt_tokens(roomy, self.request(served)))}
