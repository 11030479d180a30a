"""Encodes a conversation with its tools. The result also gives a parser for the answer."""

from dataclasses import dataclass

from tokenleap.chat import messages as rewriting
from tokenleap.chat.harmony_parser import HarmonyParser
from tokenleap.chat.parser import OutputParser
from tokenleap.chat.requests import ChatRequest
from tokenleap.chat.tool_formats.base import ToolFormat
from tokenleap.chat.tool_formats.detection import detect_tool_support
from tokenleap.chat.tools import ToolSet
from tokenleap.checkpoints.harmony import EFFORTS
from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.engine.input_processor import EncodedPrompt, InputProcessor
from tokenleap.engine.prompts import checked_messages
from tokenleap.errors import OptionError, PromptError

_OWN_VARIABLES = {"messages", "tools", "xml_tools", "continue_final_message"}


@dataclass(frozen=True)
class ChatPrompt:
    encoded: EncodedPrompt
    tools: ToolSet
    tool_format: ToolFormat
    continued: bool  # whether the prompt ends inside an answer that has begun

    def new_parser(self) -> OutputParser:
        return parser_for(self.encoded.reasoning, self.tools, self.tool_format)


def parser_for(reasoning: Reasoning | None, tools: ToolSet, tool_format: ToolFormat) -> OutputParser:
    if reasoning and reasoning.answer_header:
        return HarmonyParser(tools, tool_format)
    return OutputParser(reasoning, tools, tool_format if tool_format.opener else None)


def encode_chat(processor: InputProcessor, request: ChatRequest) -> ChatPrompt:
    """The request's messages are not changed."""
    template, tools, variables = processor.target.template, request.tools, dict(request.template_variables)
    if taken := _OWN_VARIABLES & variables.keys():
        raise OptionError(f"the template's variable {min(taken)} comes from the request, and cannot be set")
    messages = checked_messages(request.messages)
    if request.continue_final_message and messages:
        if messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
            raise PromptError("only an assistant's message without calls can be continued; end with one")
        if messages[-1]["content"]:
            variables["continue_final_message"] = True
        else:
            messages.pop()
    if not messages:
        raise PromptError("the conversation has no messages")

    support = detect_tool_support(template.source if template else "")
    messages = rewriting.with_results_linked(messages, short_ids=support.format.opener == "[TOOL_CALLS]")
    if not support.renders_calls:
        messages = rewriting.with_calls_as_text(messages, support.format)
    if not support.renders_results:
        messages = rewriting.with_results_as_text(messages)
    if template:
        messages = rewriting.with_roles_for(template, messages)
    if tools and support.tools_variable == "tools":
        variables["tools"] = [{"type": "function", "function": tool.definition} for tool in tools.tools]
    elif tools and support.tools_variable == "xml_tools":
        variables["xml_tools"] = [tool.definition for tool in tools.tools]
    elif tools and support.tools_variable == "system":
        messages = rewriting.with_tools_in_system_message(messages, tools.tools)
    elif tools:
        messages = rewriting.with_tool_instructions(messages, tools.tools)
    if template and template.is_harmony and request.effort in EFFORTS:
        variables.setdefault("reasoning_effort", EFFORTS[request.effort])
    think = request.think
    if think is None and "xml_tools" in variables:  # SmolLM3, when it reasons, seldom gets from a result to an answer
        think = False
    encoded = processor.encode(messages, think, **variables)
    return ChatPrompt(encoded, tools, support.format, "continue_final_message" in variables)
