"""Log-probabilities that wait to be written, in the shape that ollama and llama.cpp share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.server.errors import ApiError

MAX_LOGPROBS = 1_000_000  # A response holds at most this many at once. Each takes about 150 bytes.


def check_held(count: int) -> None:
    if count > MAX_LOGPROBS:
        raise ApiError(
            f"the response would hold more than the limit of {MAX_LOGPROBS:,} log-probabilities, which is "
            "tokens times choices times one more than the top ones; ask for fewer, or stream the answer",
            "logprobs",
        )


class HeldLogprobs:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._held: dict[int, list[TokenLogprobs]] = {}
        self._count = 0

    def add(self, logprobs: Sequence[TokenLogprobs], choice: int = 0) -> None:
        self._count += _count(logprobs)
        check_held(self._count)
        self._held.setdefault(choice, []).extend(logprobs)

    def take(self, choice: int = 0) -> list[Any]:
        """The choice's entries so far, for `json_text`."""
        taken = self._held.pop(choice, [])
        self._count -= _count(taken)
        return [partial(self._scored, each) for each in taken]

    def _scored(self, scored: TokenLogprobs) -> dict[str, Any]:
        others = [self._entry(*pair) for pair in scored.top_logprobs]
        return self._entry(scored.token, scored.logprob) | ({"top_logprobs": others} if others else {})

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._tokenizer.piece(token)
        return {"id": token, "token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}


def _count(logprobs: Sequence[TokenLogprobs]) -> int:
    return sum(1 + len(each.top_logprobs) for each in logprobs)
