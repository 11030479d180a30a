"""Finds the drafts that ship beside a model: `mtp-*.gguf`, `dspark-*.gguf`, `dflash-*.gguf` and `eagle3-*.gguf`."""

from pathlib import Path
from typing import NamedTuple

from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.hub import HubSnapshot, fetch_file, snapshot_holding
from tokenleap.checkpoints.model_names import own_names, words_of

_KINDS = ("mtp", "dspark", "dflash", "eagle3")


class Companion(NamedTuple):
    kind: str
    path: Path
    snapshot: HubSnapshot | None

    def fetch(self) -> Path:
        if self.snapshot and not self.path.exists():
            return fetch_file(self.snapshot, self.path.relative_to(self.snapshot.folder).as_posix())
        return self.path


def companions(checkpoint: Checkpoint) -> list[Companion]:
    """The best file of each kind, found without using the network.

    A local folder may hold several models, so there the words of a draft's name must be in the model's.
    """
    if snapshot := snapshot_holding(checkpoint.path):
        paths = {snapshot.folder / file for file in [*snapshot.gguf_files(), *(snapshot.listing() or ())]}
    else:
        paths = set((checkpoint.path.parent if checkpoint.is_gguf else checkpoint.path).glob("*.gguf"))
    names = [words_of(name) for name in own_names(checkpoint)]
    found: dict[str, Companion] = {}
    # Prefer a file that is already on disk, then 4 bits, then 8: a draft's weights are read at every step.
    for path in sorted(
        paths, key=lambda p: (not p.exists(), "q4" not in p.name.lower(), "q8" not in p.name.lower(), p)
    ):
        kind, _, model = words_of(path.name).lstrip().partition(" ")
        if kind in _KINDS and path.suffix == ".gguf" and (snapshot or any(f" {model}" in name for name in names)):
            found.setdefault(kind, Companion(kind, path, snapshot))
    return [found[kind] for kind in _KINDS if kind in found]
