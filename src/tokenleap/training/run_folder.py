"""The folder beside the output that lets a killed run go on: its data, its last checkpoint and the time it has used."""

import json
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenleap.checkpoints.config import read_config
from tokenleap.errors import OptionError
from tokenleap.files import PARTIAL_SUFFIX, replacing

RUN_VERSION = 1
SAVE_SECONDS = 60.0  # the most work that a kill should lose


class RunFolder:
    """`identity` is what its contents depend on. A folder that was made for another is refused."""

    def __init__(self, output: Path, identity: dict[str, Any], started: float) -> None:
        self.path = output.with_name(f"{output.name}.training")
        self._file, self._identity, self._started = self.path / "run.json", identity, started
        self.checkpoint = self.path / "checkpoint.safetensors"
        self._earlier_seconds = 0.0
        self._training: dict[str, Any] = {}  # what the checkpoint depends on, and when its training began
        self.writing = True  # until the data is complete
        if self._file.exists():
            self._resume()
        elif self.path.exists() and any(not path.name.endswith(PARTIAL_SUFFIX) for path in self.path.iterdir()):
            raise OptionError(f"{self.path} is in the way, and is not a training run; move it or choose another output")
        for path in self.path.glob(f"*{PARTIAL_SUFFIX}"):
            path.unlink()
        self.save()

    @property
    def seconds(self) -> float:
        """In all the run's sittings."""
        return self._earlier_seconds + time.monotonic() - self._started

    def save(self) -> None:
        state = {"version": RUN_VERSION, "identity": self._identity, "seconds": self.seconds, "writing": self.writing}
        state["training"] = self._training
        with replacing(self._file) as file:
            file.write(json.dumps(state, indent=2).encode())

    def begin_training(self, setup: dict[str, Any]) -> float:
        """Returns `seconds` as it was when the checkpoint's training began."""
        if self.checkpoint.exists() and self._training:
            self._check_same(self._training, setup, f"delete {self.checkpoint} to train afresh on the same text")
        else:
            self._training = setup | {"begun": self.seconds}
            self.save()
        return float(self._training["begun"])

    def forget_training(self) -> None:
        """Keeps only the text. The next run here has all of its time for training."""
        self.checkpoint.unlink(missing_ok=True)
        for folder in [path for path in self.path.iterdir() if path.is_dir()]:
            shutil.rmtree(folder)
        self._training, self._earlier_seconds, self._started = {}, 0.0, time.monotonic()
        self.save()

    def remove(self) -> None:
        shutil.rmtree(self.path)

    def _resume(self) -> None:
        state = read_config(self._file)
        if state.count("version") > RUN_VERSION:
            state.refuse("version", "a later release of tokenleap made this run; upgrade")
        self._check_same(state.section("identity").values, self._identity, "delete it")
        self._earlier_seconds, self.writing = state.number("seconds"), state.flag("writing", True)
        if training := state.section("training").values:
            self._training = {**training, "begun": state.section("training").number("begun")}

    def _check_same(self, before: Mapping[str, Any], now: Mapping[str, Any], remedy: str) -> None:
        for key, value in now.items():
            if before.get(key) != value:
                raise OptionError(
                    f"{self.path} holds a run whose {key} was {before.get(key)!r}, not {value!r}; "
                    f"repeat that run's options to go on with it, or {remedy}"
                )
