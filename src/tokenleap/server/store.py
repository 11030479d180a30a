"""The responses that `previous_response_id` can name. They are kept in memory, and each belongs to its key."""

import json
import threading
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from tokenleap.prefix_cache.keys import Sharing

MAX_RESPONSES = 1024
MAX_BYTES = 64 << 20


class OnDisk(NamedTuple):
    """What finds a response's prompt and answer among the stored prefixes."""

    model: str
    sharing: Sharing
    tokens: Sequence[int]


@dataclass(eq=False)
class StoredResponse:
    """Its parts are held as JSON, so that their size is what they take, and each is parsed only if it is wanted."""

    response: bytes
    output: bytes
    history: bytes  # These are the items that its prompt was made from.
    on_disk: OnDisk | None
    used: int = 0

    @property
    def size(self) -> int:
        num_tokens = len(self.on_disk.tokens) if self.on_disk else 0
        return len(self.response) + len(self.output) + len(self.history) + 4 * num_tokens


class ResponseStore:
    """Any thread may use it. An `owner` is the digest of a key."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[tuple[str, str], StoredResponse] = {}
        self._clock = count(1)
        self._lock = threading.Lock()

    def add(self, owner: str, response: dict[str, Any], history: list[dict[str, Any]], on_disk: OnDisk | None) -> None:
        on_disk = on_disk and on_disk._replace(tokens=array("I", on_disk.tokens))
        stored = StoredResponse(_encoded(response), _encoded(response["output"]), _encoded(history), on_disk)
        with self._lock:
            if stored.size <= self._max_bytes:
                stored.used = next(self._clock)
                self._entries[owner, response["id"]] = stored
                self._make_room(stored.used)

    def get(self, owner: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            if stored := self._entries.get((owner, response_id)):
                stored.used = next(self._clock)
        return stored

    def pop(self, owner: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            return self._entries.pop((owner, response_id), None)

    def _make_room(self, now: int) -> None:
        """The owner that has the most of what is short loses the response that has held the most of it unused."""
        entries = self._entries
        while True:
            shares = {name: 1 if len(entries) > MAX_RESPONSES else stored.size for name, stored in entries.items()}
            if len(entries) <= MAX_RESPONSES and sum(shares.values()) <= self._max_bytes:
                return
            totals = Counter[str]()
            for (owner, _), share in shares.items():
                totals[owner] += share
            ((largest, _),) = totals.most_common(1)
            own = (name for name in entries if name[0] == largest)
            del entries[max(own, key=lambda name: shares[name] * (now - entries[name].used))]


def _encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()
