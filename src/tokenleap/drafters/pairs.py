"""The drafts that `auto` knows, by target."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class Pair(NamedTuple):
    target: str  # found anywhere in one of the target's names, whatever the case and punctuation
    draft: str
    quant: str


# The first of a target's pairs that can be fetched is used.
PAIRS = [
    Pair("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-135M-Instruct", "q4_0"),
    Pair("Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7", "q4_0"),
    Pair("Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16", "q4_0"),
    Pair("Qwen3-8B", "deepseek-ai/dspark_qwen3_8b_block7", "q4_0"),
    Pair("Qwen3-14B", "deepseek-ai/dspark_qwen3_14b_block7", "q4_0"),
    Pair("Qwen3.5-4B", "z-lab/Qwen3.5-4B-DFlash", "q4_0"),
    Pair("Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2", "q4_0"),
    Pair("gemma-4-12B", "deepseek-ai/dspark_gemma4_12b_block7", "q4_0"),
]


def known_pairs(aliases: Iterable[str]) -> list[Pair]:
    names = [_letters(alias) for alias in aliases]
    return [pair for pair in PAIRS if any(_letters(pair.target) in name for name in names)]


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
