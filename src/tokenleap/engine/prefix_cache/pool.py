"""The prefix cache: sequences that outlive their requests, and which of them the next request should get."""

from dataclasses import dataclass

from tokenleap.backends.cache import common_prefix
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.request import Request, SequenceState

_TEMPLATE_TAIL = 5  # tokens at the end of a prompt that a template may write differently in the next turn
_WORTH_TAKING = 128  # shared tokens that justify cutting another conversation short


@dataclass(eq=False)
class _Entry:
    sequence: SequenceState
    prompt_tokens: int = 0  # of its last request
    size: int = 0  # in bytes, at its fullest: memory that was touched stays touched


class PrefixCache:
    """Has at most `max_sequences`. The idle ones keep within `budget` bytes, and the least recently used goes first."""

    def __init__(self, loop: DecodeLoop, max_sequences: int, budget: float) -> None:
        self._loop = loop
        self._max_sequences = max_sequences
        self._budget = budget
        self._idle: list[_Entry] = []  # oldest first
        self._busy: dict[SequenceState, _Entry] = {}

    @property
    def num_busy(self) -> int:
        return len(self._busy)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    @property
    def idle_bytes(self) -> int:
        return sum(entry.size for entry in list(self._idle))

    def take(self, prompt: list[int]) -> SequenceState:
        entry = self._best(prompt)
        if entry is None and len(self._idle) + len(self._busy) >= self._max_sequences:
            entry = self._idle[0]
        if entry is None:
            entry = _Entry(self._loop.new_sequence())
        else:
            self._idle.remove(entry)
        entry.prompt_tokens = len(prompt)
        self._busy[entry.sequence] = entry
        return entry.sequence

    def give_back(self, request: Request) -> None:
        """A sequence whose request failed is dropped, since nothing is known of its state."""
        entry = self._busy.pop(request.sequence)
        if request.error:
            return
        entry.size = max(entry.size, self._loop.held_bytes(entry.sequence))
        if entry.size <= self._budget:
            self._idle.append(entry)
        while self.idle_bytes > self._budget:
            del self._idle[0]

    def _best(self, prompt: list[int]) -> _Entry | None:
        """The idle sequence with the longest useful prefix. It is not copied, so the rest of its text is lost."""
        best, most = None, 0
        for entry in self._idle:
            shared = common_prefix(entry.sequence.cache.tokens, prompt)
            lost = min(entry.prompt_tokens, len(entry.sequence.cache.tokens)) - shared
            if shared > most and (lost <= min(shared, _TEMPLATE_TAIL) or shared >= max(_WORTH_TAKING, 4 * lost)):
                best, most = entry, shared
        return best
