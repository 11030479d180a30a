"""The models and drafts on this machine: in the hub's cache, and in ollama's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokenleap.checkpoints import ollama
from tokenleap.checkpoints.gguf_choice import choose_gguf, models_among, split_parts
from tokenleap.checkpoints.hub_names import HubName
from tokenleap.checkpoints.snapshots import Snapshot, cached_repos, repo_folder
from tokenleap.errors import CheckpointError


class Download(NamedTuple):
    name: str  # by which it is loaded
    path: Path
    size: int


def downloads() -> list[Download]:
    """Of several commits' copies, the newest."""
    found = {each.name: each for repo in cached_repos() for snapshot in _snapshots(repo) for each in _held(snapshot)}
    pulled = [Download(name, path, size_of([path])) for name, path in ollama.pulled()]
    return sorted([*found.values(), *pulled], key=lambda each: each.name.lower())


def files_of(name: HubName) -> list[Path]:
    """What deleting it from the hub's cache takes: the repo's folder, or one GGUF model's links and their contents."""
    if name.choice is None:
        return [folder] if (folder := repo_folder(name.repo)).exists() else []
    snapshots, links = _snapshots(name.repo), list[Path]()
    for snapshot in snapshots:
        with suppress(CheckpointError):
            first = snapshot.folder / choose_gguf(snapshot.gguf_files(), name.choice, name.repo)
            links += [part for part in split_parts(first) if part.exists()]
    others = {path.resolve() for snapshot in snapshots for path in snapshot.folder.rglob("*") if path not in links}
    contents = {link.resolve() for link in links} - others
    own = (repo_folder(name.repo) / "blobs").resolve()
    return list(dict.fromkeys([*links, *(path for path in contents if path.parent == own)]))


def size_of(paths: list[Path]) -> int:
    """A file that several links lead to counts once."""
    files = {os.path.realpath(file) for path in paths for file in [path, *path.rglob("*")] if file.is_file()}
    return sum(Path(file).stat().st_size for file in files)


def _snapshots(repo: str) -> list[Snapshot]:
    folders = sorted((repo_folder(repo) / "snapshots").glob("*/"), key=lambda folder: folder.stat().st_mtime)
    return [Snapshot(repo, folder) for folder in folders]


def _held(snapshot: Snapshot) -> Iterator[Download]:
    folder, files = snapshot.folder, snapshot.gguf_files()
    if weights := list(folder.glob("*.safetensors")):
        yield Download(snapshot.repo, folder, size_of(weights))
    for file in models_among(files):
        quant = split_parts(Path(file))[0].stem.split("-00001-of-")[0].replace(".", "-").rpartition("-")[2]
        choice = quant if choose_gguf(files, quant, snapshot.repo) == file else file
        yield Download(f"{snapshot.repo}:{choice}", folder / file, size_of(split_parts(folder / file)))
