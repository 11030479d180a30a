"""Reads a chat's messages from the terminal."""

import sys
from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from tokenleap.files import data_folder
from tokenleap.reporting import log

_QUOTES = '"""'


class LineEditor:
    def __init__(self, commands: Iterable[str]) -> None:
        keys = KeyBindings()
        keys.add("enter")(_on_enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation="  ",
            key_bindings=keys,
            history=_history(),
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            output=create_output(always_prefer_tty=True),
        )

    def read(self) -> str:
        """Raises EOFError at Ctrl-D. Ctrl-C clears what has been typed."""
        while True:
            try:
                text = self._session.prompt().strip()
            except KeyboardInterrupt:
                if not self._session.default_buffer.text:
                    print("Ctrl-D or /bye ends the chat.", file=sys.stderr)
            else:
                return text[3:-3].strip() if _is_quoted(text) else text


def _is_quoted(text: str) -> bool:
    return len(text) >= 6 and text.startswith(_QUOTES) and text.endswith(_QUOTES)


def _on_enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    # A terminal marks a paste only while the editor runs, and some never do. Then the next line is already waiting.
    waiting = (each.key for each in event.app.key_processor.input_queue)
    pasted = sys.stdout.isatty() and not buffer.text.startswith("/") and any(not isinstance(k, Keys) for k in waiting)
    if pasted or (buffer.text.startswith(_QUOTES) and not _is_quoted(buffer.text.rstrip())):
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _history() -> History:
    path = data_folder() / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        log.warning("what you type will not be kept in %s (%s)", path, error.strerror)
        return InMemoryHistory()
    return FileHistory(path)
