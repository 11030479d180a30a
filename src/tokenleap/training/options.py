"""A training run's options, checked before anything is loaded."""

import os
from dataclasses import dataclass
from typing import Any

from tokenleap.backends import check_device
from tokenleap.checkpoints.checkpoint import Source
from tokenleap.checks import check_choice, check_int, check_names, check_number
from tokenleap.errors import OptionError
from tokenleap.models.loading import QUANTS

METHODS = ("dspark", "dflash", "mtp")
MARKOV_HEADS = ("vanilla", "gated", "rnn")
SHAPE_OPTIONS = ("layers", "mlp_width", "block_size", "markov_rank", "markov_head", "vocabulary")


@dataclass(frozen=True)
class TrainOptions:
    """docs/training.md describes them. Where one is None, `initialisation.recipe` chooses."""

    method: str | None = None
    minutes: float = 20.0
    prompts: Source | None = None
    init: Source | None = None
    device: str = "cpu"
    quant: str = "q8_0"
    threads: int | None = None
    seed: int = 0
    disk_gb: float = 20.0
    tokens: int | None = None
    steps: int | None = None
    learning_rate: float | None = None
    layers: int | None = None
    mlp_width: int | None = None
    block_size: int | None = None
    markov_rank: int | None = None
    markov_head: str | None = None
    vocabulary: int | None = None
    compact: bool = False
    gguf: bool = False
    overwrite: bool = False
    keep_data: bool = False

    @classmethod
    def of(cls, given: dict[str, Any]) -> "TrainOptions":
        check_names("train", given, cls)
        return cls(**given)

    def __post_init__(self) -> None:
        for name, choices in (("method", METHODS), ("markov_head", MARKOV_HEADS)):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), choices)
        check_choice("quant", self.quant, QUANTS)
        check_device("device", self.device)
        check_number("minutes", self.minutes, 0, 1e6, above=True)
        check_number("disk_gb", self.disk_gb, 0, 1e6, above=True)
        check_int("seed", self.seed, 0, 2**31)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, 0, 1, above=True)
        limits = {
            "threads": (1, 1024),
            "tokens": (1, None),
            "steps": (1, None),
            "layers": (1, 16),
            "mlp_width": (32, 1 << 17),
        }
        limits |= {"block_size": (2, 32), "markov_rank": (1, 1024), "vocabulary": (32, None)}
        for name, bounds in limits.items():
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), *bounds)
        for name in ("prompts", "init"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise OptionError(f"{name} must be a path, not {getattr(self, name)!r:.80}")
        if self.init is not None:
            self._refuse(SHAPE_OPTIONS, "with init, whose shape is kept")

    def check_for(self, method: str) -> None:
        if method != "dspark":
            self._refuse(("markov_rank", "markov_head", "compact"), f"with the method {method}")
        if method == "dflash":
            self._refuse(("vocabulary",), "with the method dflash, whose layout has the whole vocabulary")
        if method == "mtp":
            self._refuse(("layers", "gguf"), "with the method mtp")
        if self.markov_head not in (None, "vanilla"):
            self._refuse(("gguf",), "with this markov_head, which llama.cpp does not run")

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        if given := [name for name in names if getattr(self, name)]:
            raise OptionError(f"{given[0]} cannot be used {why}")
