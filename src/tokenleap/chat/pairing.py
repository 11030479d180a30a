"""Pairs the calls in a conversation with their results."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tokenleap.chat.messages import MADE_UP_ID
from tokenleap.chat.probes import Probes
from tokenleap.chat.tool_text import results_as_text
from tokenleap.chat.turn_order import merged
from tokenleap.checkpoints.chat_template import Message

_NO_RESULT = "[This call has no result.]"


class _Round(NamedTuple):
    """A message, and the results that follow it."""

    message: Message | None  # This is None before results that follow no call.
    results: dict[int, Message]  # The keys are the places of their calls in the message.
    orphans: list[Message]  # These results answer none of its calls.


def with_results_paired(messages: Sequence[Message], probes: Probes | None, *, short_ids: bool) -> list[Message]:
    """Gives each result the id and the name of its call, and mends what the template cannot take of calls and results.

    `probes` is None if they will be written as text. `short_ids` are nine letters or digits, as Mistral demands.
    """
    rewritten: list[Message] = []
    for message, results, orphans in _rounds(messages):
        calls = [] if message is None else message.get("tool_calls", [])
        if message and calls:
            calls = [call | {"id": _short(call["id"])} for call in calls] if short_ids else calls
            if probes and len(results) < len(calls) and not probes.keeps("uc", "ucu", "ucau", "ucct"):
                results |= {
                    at: {"role": "tool", "content": _NO_RESULT} for at in range(len(calls)) if at not in results
                }
            for at, result in results.items():
                results[at] = {**result, "tool_call_id": calls[at]["id"], "name": calls[at]["function"]["name"]}
            if probes and len(calls) > 1 and not probes.keeps("uptt"):
                for at, call in enumerate(calls):
                    rewritten.append(
                        {**(message if at == 0 else {"role": "assistant", "content": ""}), "tool_calls": [call]}
                    )
                    rewritten += [results[at]] if at in results else []
            else:
                rewritten += [{**message, "tool_calls": calls}, *results.values()]
        elif message:
            rewritten.append(message)
        if orphans and probes and not probes.keeps("o", "uo", "uaoau", "uaou", "ucto"):
            orphans = [results_as_text(orphans)]
        rewritten += orphans
    return rewritten


def _rounds(messages: Sequence[Message]) -> Iterator[_Round]:
    """Some clients give each of an answer's calls a message of its own. Before results, those are joined again."""
    run: list[Message] = []
    for role, members in groupby(messages, lambda message: message["role"]):
        group = list(members)
        if role != "tool":
            yield from (_Round(message, {}, []) for message in run)
            run = group
            continue
        first = next((at for at, message in enumerate(run) if "tool_calls" in message), len(run))
        yield from (_Round(message, {}, []) for message in run[:first])
        yield _paired(merged(run[first:]) if run[first:] else None, group)
        run = []
    yield from (_Round(message, {}, []) for message in run)


def _paired(message: Message | None, results: Sequence[Message]) -> _Round:
    """A result goes by its id. If it or the call came without one, it goes by its name, or else by its place."""
    calls = message.get("tool_calls", []) if message else []
    waiting: dict[tuple[str, str | None], deque[int]] = defaultdict(deque)
    for at, call in enumerate(calls):
        made_up = [("made up", "")] * call["id"].startswith(MADE_UP_ID)
        for key in [("id", call["id"]), ("name", call["function"]["name"]), ("any", ""), *made_up]:
            waiting[key].append(at)
    taken: set[int] = set()

    def take(*keys: tuple[str, str | None]) -> int | None:
        for key in keys:
            while waiting[key]:
                if (at := waiting[key].popleft()) not in taken:
                    taken.add(at)
                    return at
        return None

    places = [take(("id", result.get("tool_call_id"))) for result in results]
    for index, result in enumerate(results):
        if places[index] is None:
            has_id = "tool_call_id" in result
            places[index] = take(("made up", "")) if has_id else take(("name", result.get("name")), ("any", ""))
    pairs = list(zip(places, results, strict=True))
    return _Round(
        message, {at: each for at, each in pairs if at is not None}, [each for at, each in pairs if at is None]
    )


def _short(call_id: str) -> str:
    fits = re.fullmatch(r"[A-Za-z0-9]{9}", call_id)
    return call_id if fits else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
