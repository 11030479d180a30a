"""Messages in the shape that chat templates read, and rewritten for templates that lack support for tools.

A message has a `role` (system, user, assistant or tool) and a string as `content`. An assistant's may also have
`reasoning_content` and `tool_calls`, whose entries `tool_call_entry` makes. A tool's may have `tool_call_id`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenleap.chat.tools import Tool
from tokenleap.checkpoints.chat_template import Message

_TOOL_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write its name and arguments as JSON between tags, like this:
<tool_call>
{{"name": "the name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def tool_call_entry(call_id: str, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Moves an assistant's calls into its content, in the Hermes format, and turns results into user messages."""
    rewritten: list[dict[str, Any]] = []
    previous_role = None
    for message in messages:
        if message["role"] != "tool":
            calls = [f"<tool_call>\n{_json(c['function'])}\n</tool_call>" for c in message.get("tool_calls") or []]
            rewritten.append({key: value for key, value in message.items() if key != "tool_calls"})
            rewritten[-1]["content"] = "\n".join(filter(None, [message["content"], *calls]))
        elif previous_role == "tool":  # many templates require the roles to alternate
            rewritten[-1]["content"] += f"\n{_tool_response(message)}"
        else:
            rewritten.append({"role": "user", "content": _tool_response(message)})
        previous_role = message["role"]
    return list(rewritten)


def with_tool_instructions(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Describes the tools and the Hermes format at the end of the system message, which is added if there is none."""
    instructions = _TOOL_INSTRUCTIONS.format(functions="\n".join(_json(tool.definition) for tool in tools))
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def _tool_response(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
