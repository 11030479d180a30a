"""Finds the drafts that ship beside a model: `mtp-*.gguf`, `dspark-*.gguf` and `dflash-*.gguf`."""

import re
from pathlib import Path
from typing import NamedTuple

from tokenleap.checkpoints import hub
from tokenleap.checkpoints.checkpoint import Checkpoint

_KINDS = ("mtp", "dspark", "dflash")
_QUANT = re.compile(r"([-_.]ud)?[-_.]([it]?q\d\w*|b?f16|f32|mxfp4\w*)$")


class Companion(NamedTuple):
    kind: str  # mtp, dspark or dflash
    path: Path
    repo_file: tuple[str, str] | None  # the repo and the file in it, if it has yet to be downloaded

    def fetch(self) -> Path:
        return hub.fetch_file(*self.repo_file) if self.repo_file else self.path


def companions(checkpoint: Checkpoint) -> list[Companion]:
    """The best file of each kind, found without using the network.

    A local folder may hold several models, so there a draft's file name must match the model's.
    """
    repo, folder, files = hub.repo_listing(checkpoint.path) or (None, *_local_listing(checkpoint))
    names = [normalise_name(name) for name in (*checkpoint.aliases, checkpoint.path.name)]
    found: dict[str, Companion] = {}
    # Prefer a file that is already on disk, then 4 bits, then 8: a draft's weights are read at every step.
    for file in sorted(
        files, key=lambda f: (not (folder / f).exists(), "q4" not in f.lower(), "q8" not in f.lower(), f)
    ):
        kind, _, model = _QUANT.sub("", Path(file).stem.lower()).partition("-")
        if kind in _KINDS and file.endswith(".gguf") and (repo or any(normalise_name(model) in name for name in names)):
            on_disk = (folder / file).exists()
            found.setdefault(kind, Companion(kind, folder / file, (repo, file) if repo and not on_disk else None))
    return [found[kind] for kind in _KINDS if kind in found]


def normalise_name(name: str) -> str:
    """Keeps only letters and digits, in lower case, for comparing names."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _local_listing(checkpoint: Checkpoint) -> tuple[Path, list[str]]:
    folder = checkpoint.path.parent if checkpoint.is_gguf else checkpoint.path
    return folder, [path.name for path in folder.glob("*.gguf")]
