"""Tells from a chat template's source how its model takes tools and writes calls."""

from typing import Literal, NamedTuple

from tokenleap.chat.tool_formats.base import ToolFormat
from tokenleap.chat.tool_formats.gemma import Gemma
from tokenleap.chat.tool_formats.json_arguments import Hermes, Llama, MistralList, MistralNamed
from tokenleap.chat.tool_formats.tagged_arguments import Glm, QwenXml


class ToolSupport(NamedTuple):
    format: ToolFormat
    tools_variable: Literal["tools", "xml_tools"] | None  # None if the template cannot list tools
    renders_calls: bool  # whether it writes out the `tool_calls` of earlier messages


def detect_tool_support(template_source: str) -> ToolSupport:
    if tool_format := _rendered_format(template_source):
        return ToolSupport(tool_format, "tools", renders_calls=True)
    # SmolLM3's template lists `xml_tools` and asks for Hermes calls, but drops an assistant's `tool_calls`.
    return ToolSupport(Hermes(), "xml_tools" if "xml_tools" in template_source else None, renders_calls=False)


def _rendered_format(source: str) -> ToolFormat | None:
    """The format in which the template writes `tool_calls`, or None if it writes them in none that we know."""
    if "tool_calls" not in source:
        return None
    if "<|tool_call>" in source:
        return Gemma()
    if "<arg_key>" in source:
        return Glm("" if "</arg_key><arg_value>" in source else "\n")
    if "<tool_call>" in source:
        return QwenXml() if "<parameter=" in source else Hermes()
    if "[TOOL_CALLS]" in source:
        return MistralNamed("[CALL_ID]" in source) if "[ARGS]" in source else MistralList()
    if "<|start_header_id|>" in source and '"parameters"' in source:
        return Llama()
    return None
