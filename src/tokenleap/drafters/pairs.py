"""The drafts that `auto` knows for a target: its own, known pairs, those trained here, and the universal one."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tokenleap.checkpoints.checkpoint import Checkpoint, Source
from tokenleap.checkpoints.companions import companions, normalise_name
from tokenleap.drafters.trained import TRAINED_QUANT, trained_for
from tokenleap.models.drafts.mtp import has_head
from tokenleap.models.loading import Model

BUNDLED = Path(__file__).with_name("bundled")  # each has its command in its README.md
_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Pair(NamedTuple):
    target: str  # found anywhere in one of the target's names, whatever the case and punctuation
    draft: str
    quant: str


# The first of a target's pairs that can be fetched is used.
PAIRS = [
    Pair("SmolLM2-1.7B", _SMALL_MODEL, "q5_0"),  # at q4_0 it is wrong a sixth more often
    Pair("SmolLM2-360M", str(BUNDLED / "SmolLM2-360M-Instruct-DSpark"), "q4_0"),
    Pair("Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7", "q4_0"),
    Pair("Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16", "q4_0"),
    Pair("Qwen3-8B", "deepseek-ai/dspark_qwen3_8b_block7", "q4_0"),
    Pair("Qwen3-14B", "deepseek-ai/dspark_qwen3_14b_block7", "q4_0"),
    Pair("Qwen3.5-4B", "z-lab/Qwen3.5-4B-DFlash", "q4_0"),
    Pair("Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2", "q4_0"),
    Pair("gemma-4-12B", "deepseek-ai/dspark_gemma4_12b_block7", "q4_0"),
]


class Candidate(NamedTuple):
    name: str
    fetch: Callable[[], Source] | None  # None: it is inside the target
    is_mtp: bool = False
    quant: str | None = None  # by default the target's


UNIVERSAL = Candidate(_SMALL_MODEL, partial(str, _SMALL_MODEL), quant="q5_0")
UNIVERSAL_DOWNLOAD = "270 MB, downloaded once"
_MIN_TARGET_BYTES = 600e6  # read in a pass: six times what the universal draft reads


def repays_universal(bytes_per_pass: float) -> bool:
    """Whether a target is slow enough to gain from the universal draft."""
    return bytes_per_pass >= _MIN_TARGET_BYTES


def candidates(target: Checkpoint) -> list[Candidate]:
    """Best first. What the model's publisher ships with it is sure to fit, and a head makes the cheapest step."""
    found = [Candidate("its own MTP head", None, is_mtp=True)] if has_head(target) else []
    found += [Candidate(each.path.name, each.fetch, each.kind == "mtp") for each in companions(target)]
    pairs = known_pairs(target.aliases)
    return found + [
        Candidate(pair.draft.replace(f"{BUNDLED}/", "the bundled "), partial(str, pair.draft), quant=pair.quant)
        for pair in pairs
    ]


def with_trained(target: Model) -> list[Candidate]:
    """`candidates`, with each draft that was trained for the target before or after them, as it measured."""
    before: list[Candidate] = []
    after: list[Candidate] = []
    for draft in trained_for(target):
        (before if draft.beats_known else after).append(
            Candidate(str(draft.path), partial(str, draft.path), quant=TRAINED_QUANT)
        )
    return before + candidates(target.checkpoint) + after


def known_pairs(aliases: Iterable[str]) -> list[Pair]:
    names = [normalise_name(alias) for alias in aliases]
    return [pair for pair in PAIRS if any(normalise_name(pair.target) in name for name in names)]
