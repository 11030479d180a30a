"""Reads a file of prompts."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tokenleap.chat.messages import checked_messages
from tokenleap.checks import check_int
from tokenleap.errors import PromptError
from tokenleap.files import decode_text

BUILT_IN = Path(__file__).with_name("suite.jsonl")


class Case(NamedTuple):
    task: str
    messages: list[Any]


def read_suite(path: Path | None, limit: int | None = None) -> list[Case]:
    """One JSON object per line, with `messages` or `prompt` (a user's message), and optionally `task`.

    `limit` is the maximum number of prompts per task.
    """
    path = path or BUILT_IN
    try:
        lines = decode_text(path.read_bytes()).split("\n")
    except OSError as error:
        raise PromptError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise PromptError(f"{path}: {error}") from None

    cases, counts = [], Counter[str]()
    for number, line in enumerate(lines, 1):
        if line := line.strip().removeprefix("\ufeff"):  # Files that were joined keep their byte-order marks.
            case = _parse(line, f"{path}, line {number}")
            counts[case.task] += 1
            if limit is None or counts[case.task] <= check_int("limit", limit, 1):
                cases.append(case)
    if not cases:
        raise PromptError(f"{path} has no prompts")
    return cases


def _parse(line: str, where: str) -> Case:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise PromptError(f"{where} is not JSON ({getattr(error, 'msg', error)}); write one object per line") from None
    if not isinstance(entry, dict) or ("messages" in entry) == ("prompt" in entry):
        raise PromptError(f'{where} should be an object with either "messages" or "prompt"')
    messages = entry.get("messages", [{"role": "user", "content": entry.get("prompt")}])
    if not isinstance(messages, list) or not messages:
        raise PromptError(f'{where}: "messages" should be a list with at least one message')
    try:
        return Case(str(entry.get("task") or "prompts"), checked_messages(messages))
    except PromptError as error:
        raise PromptError(f"{where}: {error}") from None
