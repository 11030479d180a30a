"""The drafts that `auto` knows, by target."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class Pair(NamedTuple):
    target: str  # found anywhere in one of the target's names, whatever the case and punctuation
    draft: str
    quant: str


PAIRS = [
    Pair("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-135M-Instruct", "q4_0"),
]


def known_pair(aliases: Iterable[str]) -> Pair | None:
    names = [_letters(alias) for alias in aliases]
    return next((pair for pair in PAIRS if any(_letters(pair.target) in name for name in names)), None)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
