"""A chat's turns: which of them fit in the context, and the file that /save writes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tokenleap.chat.messages import checked_messages
from tokenleap.checkpoints.chat_template import Message
from tokenleap.checkpoints.config import read_config
from tokenleap.errors import CheckpointError, OptionError
from tokenleap.files import data_folder, replacing

_FORMAT_KEY, _VERSION = "tokenleap_chat", 1


@dataclass
class Conversation:
    system: str | None = None
    think: bool | None = None
    messages: list[Message] = field(default_factory=list)
    first_read: int = 0  # the messages before this one have left the context, but are still saved

    def prompt(self, question: str, start: int | None = None) -> list[Message]:
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        earlier = self.messages[self.first_read if start is None else start :]
        return [*opening, *earlier, {"role": "user", "content": question}]

    def make_room(self, question: str, length: Callable[[list[Message]], float], context: int, answer: int) -> int:
        """Leaves out the oldest turns, and returns how many. `answer` is the room that the answer needs.

        All that stays must then be read again, so it makes room for several more turns at once.
        """
        if length(self.prompt(question)) + answer <= context:
            return 0
        starts = [i for i, message in enumerate(self.messages) if i > self.first_read and message["role"] == "user"]
        starts += [len(self.messages)] * (self.first_read < len(self.messages))
        for count, start in enumerate(starts, 1):
            tokens = length(self.prompt(question, start))
            if tokens <= context / 2 or (start == starts[-1] and tokens < context):
                self.first_read = start
                return count
        return 0  # the question is too long by itself

    def save(self, name: str) -> Path:
        path = _path(name)
        if path.exists():
            _read(path)  # only a saved chat is replaced
        content = {_FORMAT_KEY: _VERSION, "system": self.system, "think": self.think, "messages": self.messages}
        with replacing(path, mode=0o600) as file:
            file.write(json.dumps(content, indent=2).encode())
        return path


def load(name: str) -> Conversation:
    path = _path(name)
    if not path.exists():
        saved = ", ".join(sorted(each.stem for each in _path("any").parent.glob("*.json")))
        raise OptionError(f"there is no {path}; the saved chats are: {saved or 'none'}")
    return _read(path)


def _read(path: Path) -> Conversation:
    try:
        stored = read_config(path)
        if stored.count(_FORMAT_KEY) > _VERSION:
            raise OptionError(f"a later release of tokenleap saved {path}; upgrade")
        if not isinstance(stored.get("messages"), list):
            stored.refuse("messages", "expected a list")
        system = stored.text("system") if "system" in stored else None
        think = stored.flag("think") if "think" in stored else None
        return Conversation(system, think, checked_messages(stored.get("messages")))
    except CheckpointError as error:
        raise OptionError(f"not a saved chat: {error}") from None


def _path(name: str) -> Path:
    if "/" in name or name.endswith(".json"):
        return Path(re.sub("^~/", lambda _: f"{Path.home()}/", name))
    if not re.fullmatch(r"\w[\w .-]{0,99}", name):
        raise OptionError("give a name of letters and digits, or a path")
    return data_folder() / "chats" / f"{name}.json"
