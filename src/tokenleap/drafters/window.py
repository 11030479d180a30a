"""Which part of a text a small model reads: all of it if that is affordable, and otherwise its start and its end."""

from tokenleap.backends.cache import Cache

_SINK_TOKENS = 4  # the first of a text are always read, since attention leans on them
_FINGERPRINT = 16  # tokens that must match for a cache with gaps to be kept for a new prompt


class Window:
    """The cache holds the text's first `_intact` tokens, and then later stretches with `_skipped` tokens left out.

    The model sees no gaps: positions count the tokens that it has read, of which there are at most `size`.
    """

    def __init__(self, cache: Cache, size: int) -> None:
        self.cache = cache
        self._size = max(size, 4 * _SINK_TOKENS)
        self._intact = self._skipped = 0

    def restart(self, token_ids: list[int]) -> None:
        """Keeps what is of use for another text."""
        self.cache.keep([])
        if not self._skipped or token_ids[: self._position][-_FINGERPRINT:] != self.cache.tokens[-_FINGERPRINT:]:
            self._cut(token_ids)

    def unread(self, token_ids: list[int], limit: int) -> list[int]:
        """Commits the pending nodes that the text has followed. Returns the tokens to read before its last.

        They are at most `limit`, which must be more than a pass takes inline, so that a gap is never left pending.
        """
        cache, end = self.cache, len(token_ids) - 1
        if self._position > end:
            self._cut(token_ids[:end])
        if cache.num_pending:
            cache.follow(token_ids[self._position : end])
        if not self._skipped:
            self._intact = len(cache.tokens)

        if len(cache.tokens) + min(end - self._position, limit) > self._size:
            self._cut(token_ids[:_SINK_TOKENS])
        elif self._skipped:
            # Reading again must close the gaps or double what is known, so its cost stays in proportion.
            count = self._affordable(end - self._intact, self._intact, limit)
            if count >= min(end - self._intact, 2 * (len(cache.tokens) - self._intact)):
                self._cut(token_ids[: self._intact])

        start = self._position
        count = self._affordable(end - start, len(cache.tokens), limit)
        if count == end - start:
            return token_ids[start:end]
        sink = token_ids[len(cache.tokens) : _SINK_TOKENS]
        if not self._skipped:
            self._intact = len(cache.tokens) + len(sink)
        self._skipped += end - start - count
        return sink + token_ids[end - count + len(sink) : end]

    @property
    def _position(self) -> int:
        """In the text, of the next token to read."""
        return len(self.cache.tokens) + self._skipped

    def _affordable(self, wanted: int, held: int, limit: int) -> int:
        """What does not fit takes only half of the room, so that the window need not slide again at once."""
        room = self._size - held
        return wanted if wanted <= min(limit, room) else min(limit, room if wanted <= room else room // 2)

    def _cut(self, token_ids: list[int]) -> None:
        self._intact, self._skipped = self.cache.reuse(token_ids), 0
