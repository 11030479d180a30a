"""The responses that `previous_response_id` can name. They are kept in memory, and the least recently used go first."""

import json
import threading
from typing import Any, NamedTuple

MAX_RESPONSES = 1024
MAX_BYTES = 64 << 20


class Stored(NamedTuple):
    response: dict[str, Any]
    history: list[dict[str, Any]]  # all the items of the conversation, this response's output included


class ResponseStore:
    """Entries are held as JSON, so that their size is what they take. Any thread may use it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes, self._size = max_bytes, 0
        self._entries: dict[str, bytes] = {}  # the least recently used first
        self._lock = threading.Lock()

    def add(self, stored: Stored) -> None:
        data = json.dumps(stored, ensure_ascii=False).encode()
        with self._lock:
            if len(data) <= self._max_bytes:
                self._entries[stored.response["id"]] = data
                self._size += len(data)
            while self._size > self._max_bytes or len(self._entries) > MAX_RESPONSES:
                self._size -= len(self._entries.pop(next(iter(self._entries))))

    def get(self, response_id: str) -> Stored | None:
        with self._lock:
            if data := self._entries.pop(response_id, None):
                self._entries[response_id] = data
        return Stored(*json.loads(data)) if data else None

    def delete(self, response_id: str) -> bool:
        with self._lock:
            data = self._entries.pop(response_id, b"")
            self._size -= len(data)
        return bool(data)
