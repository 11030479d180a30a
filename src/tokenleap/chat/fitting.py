"""Rewrites a conversation and its tools into what one chat template takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenleap.chat import messages as rewriting
from tokenleap.chat.requests import ChatRequest
from tokenleap.chat.tool_formats.base import ToolFormat
from tokenleap.chat.tool_formats.detection import detect_tool_support
from tokenleap.checkpoints.chat_template import ChatTemplate, Message
from tokenleap.checkpoints.harmony import EFFORTS
from tokenleap.errors import OptionError, PromptError

_OWN_VARIABLES = {"messages", "tools", "xml_tools", "continue_final_message"}


@dataclass(frozen=True)
class Fitted:
    """`template.encode(messages, **variables)` is the prompt."""

    messages: Sequence[Message]
    variables: dict[str, Any]
    tool_format: ToolFormat
    warnings: Sequence[str] = ()  # They name what the request asked for and the template cannot do.

    @property
    def continued(self) -> bool:
        """Whether the prompt ends inside an answer that has begun."""
        return "continue_final_message" in self.variables


def fit(template: ChatTemplate, request: ChatRequest) -> Fitted:
    """The request's messages are not changed."""
    tools, variables = request.tools, dict(request.template_variables)
    if taken := _OWN_VARIABLES & variables.keys():
        raise OptionError(f"the template's variable {min(taken)} comes from the request, and cannot be set")
    messages = rewriting.checked_messages(request.messages)
    if request.continue_final_message and messages:
        if messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
            raise PromptError("only an assistant's message without calls can be continued; end with one")
        if messages[-1]["content"]:
            variables["continue_final_message"] = True
        else:
            messages.pop()
    if not messages:
        raise PromptError("the conversation has no messages")

    support = detect_tool_support(template.source)
    messages = rewriting.with_results_linked(messages, short_ids=support.format.opener == "[TOOL_CALLS]")
    if not support.renders_calls:
        messages = rewriting.with_calls_as_text(messages, support.format)
    if not support.renders_results:
        messages = rewriting.with_results_as_text(messages)
    messages = rewriting.with_roles_for(template, messages)
    if tools and support.tools_variable == "tools":
        variables["tools"] = [{"type": "function", "function": tool.definition} for tool in tools.tools]
    elif tools and support.tools_variable == "xml_tools":
        variables["xml_tools"] = [tool.definition for tool in tools.tools]
    elif tools and support.tools_variable == "system":
        messages = rewriting.with_tools_in_system_message(messages, tools.tools)
    elif tools:
        messages = rewriting.with_tool_instructions(messages, tools.tools)
    if template.is_harmony and request.effort in EFFORTS:
        variables.setdefault("reasoning_effort", EFFORTS[request.effort])
    think = request.think
    if think is None and "xml_tools" in variables:  # SmolLM3, when it reasons, seldom gets from a result to an answer
        think = False
    if think is not None:
        variables["enable_thinking"] = think
    return Fitted(messages, variables, support.format)
