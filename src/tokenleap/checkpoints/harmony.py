"""Harmony, the chat format of gpt-oss: an answer is several messages, each with a header that names its channel.

Its chat template has no switch for reasoning, and refuses some conversations that other templates take.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
START = "<|start|>assistant"
NEXT = f"<|end|>{START}"  # This stands between two messages of an answer.
EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
_HEADER = re.compile(f"{re.escape(ANALYSIS)}|{re.escape(FINAL)}")

_Message = Mapping[str, Any]


def is_harmony(template_source: str) -> bool:
    return "<|channel|>final" in template_source and START in template_source


def without_reasoning(*, may_call: bool) -> str:
    """What to add to a prompt. A call needs a header of its own, so then the model gets an empty analysis."""
    return ANALYSIS + NEXT if may_call else FINAL


def adapted(messages: Sequence[_Message]) -> list[_Message]:
    """Removes headers from an assistant's text, and gives each call a message of its own, followed by its result."""
    answers = (at for at, each in enumerate(messages) if each.get("role") == "assistant" and not each.get("tool_calls"))
    last_answer, rewritten, placed = max(answers, default=-1), list[_Message](), set[int]()
    for index, message in enumerate(messages):
        if message.get("role") != "assistant":
            rewritten += [] if index in placed else [message]
            continue
        results: dict[object, deque[int]] = defaultdict(deque)
        for at in takewhile(lambda at: messages[at].get("role") == "tool", range(index + 1, len(messages))):
            results[messages[at].get("tool_call_id")].append(at)
        for each in _one_call_each(message, answered=index < last_answer):
            rewritten.append(each)
            if "tool_calls" in each and (waiting := results[each["tool_calls"][0].get("id")]):
                placed.add(at := waiting.popleft())
                rewritten.append(messages[at])
    return rewritten


def _one_call_each(message: _Message, *, answered: bool) -> Iterator[_Message]:
    """Text before a call joins the analysis. The template drops that once it is `answered`, so then it stands alone."""
    content, calls, before = message.get("content") or "", message.get("tool_calls"), ""
    if _HEADER.search(content := content if isinstance(content, str) else str(content)):
        before, _, content = content.rpartition(FINAL)
        if content.startswith(ANALYSIS):  # The answer was cut short.
            before, content = content, ""
        content = _HEADER.sub("", content)
    thinking = _HEADER.sub("", str(message.get("thinking") or before.removesuffix(NEXT)))
    if not calls or (content and answered):
        yield {"role": "assistant", "content": content} | ({"thinking": thinking} if thinking else {})
        thinking = content = ""
    for index, call in enumerate(calls or ()):
        said = "" if index else "\n\n".join(filter(None, [thinking, content]))
        yield {"role": "assistant", "content": "", "thinking": said, "tool_calls": [call]}
