"""Mends the order of a conversation's turns, where a template would refuse it or drop a message.

What is done at a message depends on those before it, so that a later prompt starts like an earlier one. `probes.py`
explains the shapes, such as "uctu".
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from tokenleap.chat.messages import assistant_message
from tokenleap.chat.probes import Probes
from tokenleap.checkpoints.chat_template import Message
from tokenleap.checkpoints.escaping import joined

_BEGIN: Message = {"role": "user", "content": "Begin."}
_CONTINUE: Message = {"role": "user", "content": "Continue."}
_ACKNOWLEDGEMENT: Message = {"role": "assistant", "content": "OK."}
_SHAPE_UP_TO = {"u": "u", "a": "ua", "c": "uc", "t": "uct"}  # These are the shortest that end in each kind of message.


def merged(messages: Sequence[Message]) -> Message:
    """One message for several of one role."""
    first = messages[0]
    if len(messages) == 1:
        return first
    content = joined((each["content"] for each in messages), "\n\n")
    if first["role"] != "assistant":
        return {**first, "content": content}
    reasoning = joined((each.get("reasoning_content", "") for each in messages), "\n\n")
    calls = [call for each in messages for call in each.get("tool_calls", ())]
    return {**first, **assistant_message(content, reasoning, calls)}


def with_one_opening_system(messages: Sequence[Message]) -> list[Message]:
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    return [merged(opening), *messages[len(opening) :]] if opening else list(messages)


def with_user_first(messages: Sequence[Message], probes: Probes) -> list[Message]:
    """The messages have one opening system message at most."""
    start = int(messages[0]["role"] == "system")
    kinds = "".join(map(_kind, messages[start : start + 2]))
    if kinds.startswith("u"):
        return list(messages)
    shapes = ["au"] if kinds == "au" else ["au", "a", "ct"] if kinds else [""]
    if probes.keeps(*("s" * start + shape for shape in shapes)):
        return list(messages)
    return [*messages[:start], _BEGIN, *messages[start:]]


def with_turns_in_order(messages: Sequence[Message], probes: Probes, *, answered_next: bool) -> list[Message]:
    """`answered_next` says that the prompt is to end with the header of a new answer."""
    start = int(messages[0]["role"] == "system")
    runs: list[list[Message]] = []  # Each of these becomes one message.
    for message in _writable(messages[start:], probes):
        last = _kind(runs[-1][-1]) if runs else "s"
        if message["role"] == "system" and last != "s" and not _keeps_system_after(last, probes):
            message = {**message, "role": "user"}
        pair = last + _kind(message)
        if (pair == "uu" and not probes.keeps("uu", "uauu")) or (pair == "aa" and not probes.keeps("uaau")):
            runs[-1].append(message)
        elif pair == "ac" and not probes.keeps("uactau"):
            if probes.keeps("umtau"):
                runs[-1].append(message)
            else:
                runs += [[_CONTINUE], [message]]
        elif pair == "tu" and not probes.keeps("uctu"):
            runs += [[_ACKNOWLEDGEMENT], [message]]
        else:
            runs.append([message])
    turns = [*messages[:start], *map(merged, runs)]
    if answered_next and runs:
        last = _kind(turns[-1])
        if (last == "a" and not probes.keeps("ua")) or (last == "s" and not probes.keeps("us", "uas")):
            turns.append(_CONTINUE)
    return _with_system_kept(turns, probes) if start else turns


def _writable(messages: Sequence[Message], probes: Probes) -> Iterator[Message]:
    """Text that the template would drop beside a call gets a message of its own. An empty answer goes, if refused."""
    for index, message in enumerate(messages):
        kind = _kind(message)
        if kind == "c" and message["content"] and not probes.keeps("umt", "umtau"):
            yield assistant_message(message["content"])
            yield {**message, "content": ""}
        elif kind == "a" and not message["content"] and not probes.keeps("ueu"):
            if message.get("reasoning_content") or index == 0:
                yield {**message, "content": _ACKNOWLEDGEMENT["content"]}
        else:
            yield message


def _keeps_system_after(kind: str, probes: Probes) -> bool:
    before = _SHAPE_UP_TO[kind]
    return probes.keeps(f"{before}su", f"s{before}su", f"{before}sau", f"{before}ssu")


def _with_system_kept(messages: list[Message], probes: Probes) -> list[Message]:
    """With no place for the system message, it opens the first user's. Mistral Nemo's place is in the last user's."""
    system, *rest = messages
    if not probes.keeps("su", "suau"):
        place = 0
    elif rest and rest[-1]["role"] != "user" and not probes.writes("sua"):
        place = max((index for index, message in enumerate(rest) if message["role"] == "user"), default=0)
    else:
        return messages
    if not rest or rest[place]["role"] != "user":
        return [{**system, "role": "user"}, *rest]
    rest[place] = {**rest[place], "content": joined([system["content"], rest[place]["content"]], "\n\n")}
    return rest


def _kind(message: Message) -> str:
    return "c" if "tool_calls" in message else str(message["role"][0])
