"""Messages in the shape that chat templates read, and rewritten for what a template lacks.

A message has a `role` (system, user, assistant or tool) and a string as `content`. An assistant's may also have
`reasoning_content` and `tool_calls`, whose entries `tool_call_entry` makes. A tool's may have `tool_call_id`.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from tokenleap.chat.tool_formats.base import ParsedCall, ToolFormat
from tokenleap.chat.tools import Tool, ToolCall
from tokenleap.checkpoints.chat_template import ChatTemplate, Message
from tokenleap.checks import shown
from tokenleap.errors import PromptError

_TOOL_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write its name and arguments as JSON between tags, like this:
<tool_call>
{{"name": "the name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def checked_messages(messages: Sequence[object]) -> list[Message]:
    """From messages as any front end passes them on."""
    return [_checked_message(index, message) for index, message in enumerate(messages)]


def _checked_message(index: int, message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(
            f'message {index} should look like {{"role": "user", "content": "..."}}, not {shown(message)}'
        )
    content, calls = message.get("content"), message.get("tool_calls") or []
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise PromptError(f"message {index} has a part that is not text; only text is supported")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and calls):
        raise PromptError(f"the content of message {index} should be text, not {shown(content)}")
    if not isinstance(calls, list | tuple):
        raise PromptError(f"tool_calls must be a list, not {shown(calls)}")
    entries = {"tool_calls": [_call_entry(number, call) for number, call in enumerate(calls)]} if calls else {}
    return {**message, "content": content or "", **entries}


def _call_entry(index: int, call: Any) -> dict[str, Any]:
    """From a result's call, or from one in OpenAI's shape."""
    if isinstance(call, ToolCall):
        return tool_call_entry(*call)
    with suppress(AttributeError, KeyError, ValueError):
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, Mapping):
            return tool_call_entry(str(call.get("id", f"call{index}")), str(function["name"]), arguments)
    raise PromptError(f"an earlier call needs a name, and an object as its arguments, unlike {shown(call)}")


def tool_call_entry(call_id: str, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def assistant_message(content: str, reasoning: str = "", calls: Sequence[Mapping[str, Any]] = ()) -> dict[str, Any]:
    names = ("reasoning_content", "reasoning", "thinking")  # templates differ
    extras = {**dict.fromkeys(names, reasoning), "tool_calls": list(calls)}
    return {"role": "assistant", "content": content} | {key: value for key, value in extras.items() if value}


def with_results_linked(messages: Sequence[Message], *, short_ids: bool) -> list[Message]:
    """Gives each result the id and the name of its call. `short_ids` are nine letters or digits, as Mistral demands."""

    def written(given: str) -> str:
        fits = not short_ids or re.fullmatch(r"[A-Za-z0-9]{9}", given)
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]

    rewritten: list[Message] = []
    unanswered: dict[str, str] = {}  # names by id
    for message in messages:
        changes: dict[str, Any] = {}
        if calls := message.get("tool_calls"):
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
            changes["tool_calls"] = [call | {"id": written(call["id"])} for call in calls]
        elif message["role"] == "tool":
            call_id = message.get("tool_call_id") or next(iter(unanswered), "")
            changes["tool_call_id"] = written(call_id)
            if name := unanswered.pop(call_id, None):
                changes["name"] = message.get("name", name)
        rewritten.append({**message, **changes})
    return rewritten


def with_roles_for(template: ChatTemplate, messages: Sequence[Message]) -> list[Message]:
    """Merges the opening system messages. A later one becomes the user's, if the template would refuse or drop it."""
    opening = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    rest = list(messages[opening:])
    if any(each["role"] == "system" for each in rest) and not template.keeps(
        "system", "user", "assistant", "system", "user"
    ):
        rest = [{**each, "role": "user"} if each["role"] == "system" else each for each in rest]
    rewritten = [_merged(messages[:opening])] if opening else []
    for role, group in groupby(rest, lambda message: message["role"]):
        run = list(group)
        must_alternate = role == "user" and len(run) > 1 and not template.keeps("user", "user")
        rewritten += [_merged(run)] if must_alternate else run
    return rewritten


def _merged(messages: Sequence[Message]) -> Message:
    return {**messages[0], "content": "\n\n".join(message["content"] for message in messages if message["content"])}


def with_calls_as_text(messages: Sequence[Message], tool_format: ToolFormat) -> list[Message]:
    """Moves an assistant's calls into its content."""
    rewritten: list[Message] = []
    for message in messages:
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if entries := message.get("tool_calls"):
            calls = [ParsedCall(entry["function"]["name"], entry["function"]["arguments"]) for entry in entries]
            rest["content"] = "\n".join(filter(None, [message["content"], tool_format.write(calls)]))
        rewritten.append(rest)
    return rewritten


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Turns results into user messages."""
    rewritten: list[dict[str, Any]] = []
    previous_role = None
    for message in messages:
        if message["role"] != "tool":
            rewritten.append(dict(message))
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


def with_tools_in_system_message(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Phi-4-mini's template reads them there, as text."""
    opening = {"role": "system", "content": "You are a helpful assistant with some tools."}
    first, *rest = messages if messages[0]["role"] == "system" else [opening, *messages]
    return [{**first, "tools": _json([tool.definition for tool in tools])}, *rest]


def _tool_response(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
