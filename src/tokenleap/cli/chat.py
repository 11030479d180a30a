"""The chat in a terminal."""

import math
import re
import sys
from collections.abc import Callable
from typing import Any

from tokenleap.api.engine import Engine
from tokenleap.chat.limits import ContextError
from tokenleap.chat.messages import assistant_message
from tokenleap.checkpoints.chat_template import Message
from tokenleap.cli import conversation
from tokenleap.cli.conversation import Conversation
from tokenleap.cli.display import Display
from tokenleap.cli.line_editor import LineEditor
from tokenleap.cli.terminal import printable
from tokenleap.errors import OptionError, TokenleapError

_HELP = '''/clear          start a new chat, with the same system message
/system [TEXT]  show or set the system message; /system none removes it
/think [on|off] switch reasoning; with no word, to the other
/save NAME      keep this chat, under a name or at a path
/load NAME      go on with a saved chat
/bye            leave, as Ctrl-D does
Enter sends. For several lines: paste them, press Alt-Enter, or put them between """.
Up, Down and Ctrl-R find earlier messages. Ctrl-C stops an answer, or clears the line.'''


class Chat:
    """`arguments` are for `Engine.begin`. With `raw`, each message is continued by itself."""

    def __init__(
        self, engine: Engine, start: Conversation, arguments: dict[str, Any], display: Display, raw: bool
    ) -> None:
        self._engine, self._talk, self._arguments, self._display, self._raw = engine, start, arguments, display, raw
        self._commands: dict[str, Callable[[str], str]] = {
            **dict.fromkeys(["/help", "/?"], lambda _: _HELP),
            **dict.fromkeys(["/bye", "/exit"], _leave),
            "/clear": self._clear,
            "/system": self._system,
            "/think": self._think,
            "/save": lambda name: f"Saved as {self._talk.save(name)}.",
            "/load": self._load,
        }

    def run(self) -> None:
        read = LineEditor(self._commands).read if sys.stdout.isatty() or sys.stderr.isatty() else input
        _note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                self._handle(read())
            except EOFError:
                return
            except KeyboardInterrupt:
                _note("\nStopped.")
            except TokenleapError as error:
                _note(f"error: {error}")

    def _handle(self, text: str) -> None:
        if command := re.fullmatch(r"(/[a-z?]+)(?:\s+(.*))?", text, re.DOTALL):
            if command[1] not in self._commands:
                raise OptionError(f'{command[1]} is not a command; see /help, or put the message between """')
            try:
                _note(self._commands[command[1]](command[2] or ""))
            except OSError as error:
                raise OptionError(f"{command[2]}: {error.strerror}") from None
        elif text:
            self._ask(text)

    def _ask(self, question: str) -> None:
        talk, context = self._talk, self._engine.context
        room = min(self._arguments["max_tokens"] or context, context // 4)
        if not self._raw and (dropped := talk.make_room(question, self._length, context, room)):
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            _note(f"The context is full, so the model no longer sees the oldest {turns}.")
        prompt = question if self._raw else talk.prompt(question)
        with self._engine.begin(prompt, think=talk.think, **self._arguments) as generation:
            try:
                self._display.show(generation)
            finally:  # a turn that was stopped stays, as far as it came
                answer = assistant_message(generation.content, generation.reasoning)
                talk.messages += [{"role": "user", "content": question}, answer]

    def _length(self, messages: list[Message]) -> float:
        try:
            return len(self._engine.encode(messages, think=self._talk.think))
        except ContextError:
            return math.inf

    def _clear(self, _: str) -> str:
        self._talk = Conversation(self._talk.system, self._talk.think)
        return "A new chat."

    def _system(self, text: str) -> str:
        if text:
            self._talk.system = None if text == "none" else text
        return "There is no system message." if self._talk.system is None else f"System message: {self._talk.system}"

    def _think(self, word: str) -> str:
        if word not in ("", "on", "off"):
            raise OptionError("/think takes on or off")
        probe = [{"role": "user", "content": "Hi"}]
        on, off, now = (self._engine.encode(probe, think=think) for think in (True, False, self._talk.think))
        if on == off:
            return "This model's template has no switch for reasoning."
        self._talk.think = word == "on" if word else now == off
        return f"Reasoning is {'on' if self._talk.think else 'off'}."

    def _load(self, name: str) -> str:
        self._talk = conversation.load(name)
        asked = [message["content"] for message in self._talk.messages if message["role"] == "user"]
        return f"Loaded {len(asked)} turn{'s' * (len(asked) != 1)}." + "".join(
            f" The last began: {q:.60}" for q in asked[-1:]
        )


def _leave(_: str) -> str:
    raise EOFError


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
