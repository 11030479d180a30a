"""What is on disk of a repo: the hub client's folder for each commit, and our listing of that commit's files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokenleap.files import cache_folder, replacing

_LISTING_VERSION = 1


class Snapshot(NamedTuple):
    repo: str
    folder: Path  # named after the commit

    @property
    def commit(self) -> str:
        return self.folder.name

    def gguf_files(self) -> list[str]:
        """Those that are downloaded."""
        return [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*.gguf") if file.exists()]

    def listing(self) -> dict[str, int] | None:
        """The size of each of the commit's files. None if another program downloaded it."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._listing_path.read_bytes())
            if stored["version"] == _LISTING_VERSION:
                return dict(stored["files"])
        return None

    def save_listing(self, sizes: dict[str, int]) -> None:
        with suppress(OSError), replacing(self._listing_path) as file:
            file.write(json.dumps({"version": _LISTING_VERSION, "files": sizes}).encode())

    @property
    def _listing_path(self) -> Path:
        return cache_folder() / "listings" / f"{self.repo.replace('/', '--')}--{self.commit}.json"


def snapshot_at(repo: str, commit: str) -> Snapshot:
    return Snapshot(repo, repo_folder(repo) / "snapshots" / commit)


def snapshot_holding(path: Path) -> Snapshot | None:
    for folder in (path, *path.parents):
        if folder.parent.name == "snapshots" and (name := folder.parent.parent.name).startswith("models--"):
            return Snapshot(name.removeprefix("models--").replace("--", "/"), folder)
    return None


def snapshots_of(repo: str, revision: str | None) -> list[Snapshot]:
    """The revision's. With none, the main branch's, and then, newest first, those that no other branch or tag names."""
    root = repo_folder(repo)
    with suppress(OSError, ValueError):
        refs = {
            path.relative_to(root / "refs").as_posix(): path.read_text().strip()
            for path in (root / "refs").rglob("*")
            if path.is_file()
        }
        folders = sorted((root / "snapshots").iterdir(), key=lambda folder: -folder.stat().st_mtime)
        commits = [refs.get(revision or "main", revision)]
        if revision is None and "main" in refs:
            commits += [folder.name for folder in folders if folder.name not in refs.values()]
        return [Snapshot(repo, folder) for commit in commits for folder in folders if folder.name == commit]
    return []


def cached_repos() -> list[str]:
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in _cache().glob("models--*")]


def repo_folder(repo: str) -> Path:
    return _cache() / f"models--{repo.replace('/', '--')}"


def _cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
