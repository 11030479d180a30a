"""The prefix cache: slots that outlive their requests, and which of them the next request should get."""

from dataclasses import dataclass

from tokenleap.backends.cache import common_prefix
from tokenleap.engine.loop import Loop
from tokenleap.engine.request import Request, Slot

_HEADER = 5  # tokens at the end of a prompt that a template may write differently in the next turn
_WORTH_TAKING = 128  # shared tokens that justify cutting another conversation short


@dataclass(eq=False)
class _Entry:
    slot: Slot
    prompt_tokens: int = 0  # of its last request
    size: int = 0  # in bytes, at its fullest: memory that was touched stays touched


class SlotPool:
    """Has at most `most_slots`. The idle ones keep within `budget` bytes, and the least recently used goes first."""

    def __init__(self, loop: Loop, most_slots: int, budget: float) -> None:
        self._loop = loop
        self._most_slots = most_slots
        self._budget = budget
        self._idle: list[_Entry] = []  # oldest first
        self._busy: dict[Slot, _Entry] = {}

    @property
    def num_busy(self) -> int:
        return len(self._busy)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    @property
    def idle_bytes(self) -> int:
        return sum(entry.size for entry in list(self._idle))

    def take(self, prompt: list[int]) -> Slot:
        entry = self._best(prompt)
        if entry is None and len(self._idle) + len(self._busy) >= self._most_slots:
            entry = self._idle[0]
        if entry is None:
            entry = _Entry(self._loop.new_slot())
        else:
            self._idle.remove(entry)
        entry.prompt_tokens = len(prompt)
        self._busy[entry.slot] = entry
        return entry.slot

    def give_back(self, request: Request) -> None:
        """A slot whose request failed is dropped, since nothing is known of its state."""
        entry = self._busy.pop(request.slot)
        if request.error:
            return
        entry.size = max(entry.size, self._loop.held_bytes(entry.slot))
        if entry.size <= self._budget:
            self._idle.append(entry)
        while self.idle_bytes > self._budget:
            del self._idle[0]

    def _best(self, prompt: list[int]) -> _Entry | None:
        """Slots cannot be copied, so using a part of one costs its conversation the rest."""
        best, most = None, 0
        for entry in self._idle:
            shared = common_prefix(entry.slot.cache.tokens, prompt)
            lost = min(entry.prompt_tokens, len(entry.slot.cache.tokens)) - shared
            if shared > most and (lost <= min(shared, _HEADER) or shared >= max(_WORTH_TAKING, 4 * lost)):
                best, most = entry, shared
        return best
