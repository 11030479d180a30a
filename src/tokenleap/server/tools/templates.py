"""Finds the format of calls that a chat template teaches, and teaches one where the template has none."""

import json
from collections.abc import Sequence
from typing import Any

from tokenleap.checkpoints.chat_template import Message
from tokenleap.server.tools.format import Format
from tokenleap.server.tools.gemma_format import Gemma
from tokenleap.server.tools.json_formats import Hermes, Llama, MistralList, MistralNamed
from tokenleap.server.tools.tagged_formats import Glm, QwenXml

TAUGHT_FORMAT = Hermes()
_LESSON = """You can call these functions:
{functions}

To call one, write its name and arguments as JSON between tags, like this:
<tool_call>
{{"name": "the name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def native_format(source: str) -> Format | None:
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


def taught(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """The conversation with its tools, calls and results as plain text, in `TAUGHT_FORMAT`."""
    plain: list[dict[str, Any]] = []
    previous = None
    for message in messages:
        if message["role"] != "tool":
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
            plain.append({key: value for key, value in message.items() if key != "tool_calls"})
            plain[-1]["content"] = "\n".join(filter(None, [message["content"], *calls]))
        elif previous == "tool":  # many templates insist that the roles alternate
            plain[-1]["content"] += f"\n{_result(message)}"
        else:
            plain.append({"role": "user", "content": _result(message)})
        previous = message["role"]
    if tools:
        lesson = _LESSON.format(functions="\n".join(_json(tool["function"]) for tool in tools))
        if plain[0]["role"] == "system":
            plain[0]["content"] += f"\n\n{lesson}"
        else:
            plain.insert(0, {"role": "system", "content": lesson})
    return list(plain)


def _result(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
