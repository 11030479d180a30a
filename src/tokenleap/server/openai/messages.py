"""Reads OpenAI's `messages` into the shape that `chat/messages.py` describes."""

from typing import Any

from tokenleap.chat.messages import tool_call_entry
from tokenleap.checkpoints.chat_template import Message
from tokenleap.server.body import parse_json
from tokenleap.server.errors import ApiError
from tokenleap.server.fields import Fields

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_messages(entries: list[Any]) -> list[Message]:
    if not entries:
        raise ApiError("messages is empty", "messages")
    return [_message(Fields(message, f"messages[{index}]")) for index, message in enumerate(entries)]


def read_text(fields: Fields, name: str) -> str:
    """Reads a field that is a string or a list of text parts."""
    content = fields.get(name, str | list, "")
    if isinstance(content, str):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise fields.error(name, "has a part that is not text; only text is supported")
    return "".join(part["text"] for part in content)


def _message(fields: Fields) -> Message:
    role = fields.one_of("role", _ROLES, None)
    if role is None:
        raise fields.error("role", "is missing")
    if role != "assistant" and not fields.has("content"):
        raise fields.error("content", "is missing")
    message: dict[str, Any] = {
        "role": "system" if role == "developer" else role,
        "content": read_text(fields, "content"),
    }
    for name in ("name", "tool_call_id", "reasoning_content"):
        if value := fields.get(name, str, None):
            message[name] = value
    if calls := fields.get("tool_calls", list, None):
        message["tool_calls"] = [_call(Fields(call, fields.path(f"tool_calls[{i}]"))) for i, call in enumerate(calls)]
    for name in ("function_call", "audio"):
        if fields.has(name):
            raise fields.error(name, "is not supported; remove it")
    return message


def _call(fields: Fields) -> dict[str, Any]:
    function = fields.nested("function")
    name, arguments = function.require("name", str), function.get("arguments", str | dict, "")
    if isinstance(arguments, str):
        arguments = parse_json(arguments or "{}", function.path("arguments"))
    if not isinstance(arguments, dict):
        raise function.error("arguments", "must be a JSON object")
    return tool_call_entry(fields.get("id", str, ""), name, arguments)
