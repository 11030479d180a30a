"""What a model's packaging sets for its requests, apart from sampling."""

from dataclasses import dataclass
from typing import NamedTuple


class PresetMessage(NamedTuple):
    role: str  # The role is system, user or assistant.
    content: str


@dataclass(frozen=True)
class Presets:
    """A request's own value replaces each of these, apart from `messages`. Only ollama's models have any."""

    system: str = ""  # This opens a conversation that does not start with a system message.
    messages: tuple[PresetMessage, ...] = ()  # These come after `system`, and before a conversation's own messages.
    stops: tuple[str, ...] = ()
    max_tokens: int | None = None
    context: int | None = None
    seed: int | None = None
