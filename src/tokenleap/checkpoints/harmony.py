"""Harmony, the chat format of gpt-oss: an answer is several messages, each with a header that names its channel.

Its chat template has no switch for reasoning, and refuses some conversations that other templates take.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
START = "<|start|>assistant"
NEXT = f"<|end|>{START}"  # between two messages of an answer
EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
_HEADER = re.compile(f"{re.escape(ANALYSIS)}|{re.escape(FINAL)}")

_Message = Mapping[str, Any]


def is_harmony(template_source: str) -> bool:
    return "<|channel|>final" in template_source and START in template_source


def without_reasoning(*, may_call: bool) -> str:
    """What to add to a prompt. A call needs a header of its own, so then the model gets an empty analysis."""
    return ANALYSIS + NEXT if may_call else FINAL


def adapted(messages: Sequence[_Message]) -> list[_Message]:
    """With no headers in an assistant's text, and with one call to a message, followed by its result."""
    rest, result = list(messages), list[_Message]()
    while rest:
        message = rest.pop(0)
        if message.get("role") != "assistant":
            result.append(message)
            continue
        for each in _one_call_each(message):
            result.append(each)
            ids = [call.get("id") for call in each.get("tool_calls", ())]
            results = next((at for at, later in enumerate(rest) if later.get("role") != "tool"), len(rest))
            result += [rest.pop(at) for at in [at for at in range(results) if rest[at].get("tool_call_id") in ids][:1]]
    return result


def _one_call_each(message: _Message) -> Iterator[_Message]:
    before, _, content = str(message.get("content") or "").rpartition(FINAL)
    if content.startswith(ANALYSIS):  # the answer was cut short
        before, content = content, ""
    thinking = _HEADER.sub("", str(message.get("thinking") or before.removesuffix(NEXT)))
    content, calls = _HEADER.sub("", content), message.get("tool_calls")
    if not calls:
        yield {"role": "assistant", "content": content} | ({"thinking": thinking} if thinking else {})
    for index, call in enumerate(calls or ()):
        said = "" if index else "\n\n".join(filter(None, [thinking, content]))
        yield {"role": "assistant", "content": "", "thinking": said, "tool_calls": [call]}
