"""Turns a hub name into local files. Files that are already downloaded are used without a network request."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from tokenleap.checkpoints.config import Config, read_config
from tokenleap.checkpoints.safetensors_files import INDEX, weight_files
from tokenleap.errors import CheckpointError, first_line
from tokenleap.files import cache_folder, replacing
from tokenleap.reporting import log

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_CONFIG_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja", INDEX]
_CONFIG_FILES.append("mask_embedding.pt")  # never opened: a draft that has it is refused
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# GGUF files that ship beside a model: vision projectors and importance matrices, then drafts.
_NOT_A_MODEL = re.compile(r"^(mmproj|imatrix)[-_.]|[-_.]mmproj", re.IGNORECASE)
_DRAFT = re.compile(r"(mtp|dflash|dspark|eagle3?)[-_.]", re.IGNORECASE)


def fetch(name: str, vet: Callable[[Config], object] | None = None) -> Path:
    """The folder of `owner/repo`, or the GGUF file of `owner/repo:QUANT`.

    `vet` gets a safetensors model's config first, and may raise to avoid downloading the weights.
    """
    match = _NAME.fullmatch(name)
    if not match or name.endswith(".gguf"):
        raise CheckpointError(f"no such file or folder: {name} (a hub model is written owner/repo or owner/repo:QUANT)")
    repo, quant = match.groups()
    with _fetch_errors(name):
        return _cached(repo, quant) or _download(repo, quant, vet)


def fetch_file(repo: str, file: str) -> Path:
    log.info("downloading %s from %s", file, repo)
    with _fetch_errors(f"{repo}/{file}"):
        return _download_files(repo, [file]) / file


def repo_listing(path: Path) -> tuple[str, Path, list[str]] | None:
    """For a path in the hub's cache: its repo, the snapshot's folder, and the repo's known GGUF files."""
    for folder in (path, *path.parents):
        if folder.parent.name == "snapshots" and (name := folder.parent.parent.name).startswith("models--"):
            repo = name.removeprefix("models--").replace("--", "/")
            files = {file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf")}
            with suppress(OSError, ValueError):
                files.update(_listing_path(repo).read_text("utf-8").splitlines())
            return repo, folder, sorted(files)
    return None


def _listing_path(repo: str) -> Path:
    """The file that lists a repo's GGUF drafts, as they were when its model was downloaded."""
    return cache_folder() / "listings" / f"{repo.replace('/', '--')}.txt"


@contextmanager
def _fetch_errors(name: str) -> Iterator[None]:
    """Turns any failure of the hub's client into a one-line `CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors, and that library varies by release
        raise CheckpointError(
            f"{name} is not a local path, and fetching it from the hub failed ({first_line(error)}); "
            "check the name, the network and, for a gated model, `hf auth login`"
        ) from None


def split_parts(path: Path) -> list[Path]:
    """All the files of a GGUF model, given one of them."""
    match = _SPLIT.search(path.name)
    if not match:
        return [path]
    stem, total = path.name[: match.start()], match[2]
    return [path.with_name(f"{stem}-{i:05}-of-{total}.gguf") for i in range(1, max(int(total), 1) + 1)]


def choose_gguf(files: Iterable[str], quant: str | None, where: str) -> str:
    """The one GGUF model among `files` that has the quantisation in its name, or the first part of it.

    Draft files are considered only if there is no other model.
    """
    usable = {split_parts(Path(f))[0] for f in files if f.endswith(".gguf") and not _NOT_A_MODEL.search(Path(f).name)}
    models = sorted(map(str, [path for path in usable if not _DRAFT.match(path.name)] or usable))
    ending = re.compile(rf"(^|[-_./]){re.escape(quant or '')}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    fitting = [model for model in models if quant is None or ending.search(model)]
    if len(fitting) == 1 or (fitting and quant):
        return min(fitting, key=len)
    if not models:
        raise CheckpointError(f"{where} holds no model: it has neither config.json with safetensors nor a GGUF file")
    problem = f"no {quant} file" if quant else "several GGUF files"
    raise CheckpointError(f"{where} has {problem}; name one, as a path or as repo:QUANT: {', '.join(models)}")


def _cached(repo: str, quant: str | None) -> Path | None:
    """The model in the hub's local cache, if all its files are there."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    with suppress(OSError, CheckpointError):
        folder = cache / "snapshots" / (cache / "refs/main").read_text().strip()
        weights = weight_files(folder)
        if quant is None and weights:
            # Another tool may have fetched only some files; a draft has no tokenizer.
            needed = [*weights, folder / "config.json"]
            if "Draft" not in (names := str(read_config(needed[-1]).get("architectures"))) and "Spark" not in names:
                needed += [folder / "tokenizer.json", folder / "tokenizer_config.json"]
            return folder if all(path.exists() for path in needed) else None
        path = folder / choose_gguf([str(p.relative_to(folder)) for p in folder.rglob("*.gguf")], quant, repo)
        return path if all(part.exists() for part in split_parts(path)) else None
    return None


def _download(repo: str, quant: str | None, vet: Callable[[Config], object] | None) -> Path:
    from huggingface_hub import HfApi

    files = [sibling.rfilename for sibling in HfApi().model_info(repo, timeout=20).siblings or []]
    weights = [file for file in files if file.endswith(".safetensors") and "/" not in file]
    log.info("downloading %s", repo)
    if drafts := [file for file in files if file.endswith(".gguf") and _DRAFT.match(Path(file).name)]:
        with suppress(OSError), replacing(_listing_path(repo)) as listing:  # later starts then need no request
            listing.write("\n".join(drafts).encode())
    if quant is None and weights and "config.json" in files:
        folder = _download_files(repo, [file for file in files if any(fnmatchcase(file, p) for p in _CONFIG_FILES)])
        if vet:
            vet(read_config(folder / "config.json"))
        if INDEX in files:
            weights = [path.name for path in weight_files(folder)]
        elif "model.safetensors" in weights:
            weights = ["model.safetensors"]
        return _download_files(repo, weights)
    first = Path(choose_gguf(files, quant, repo))
    return _download_files(repo, [part.as_posix() for part in split_parts(first)]) / first


def _download_files(repo: str, files: list[str]) -> Path:
    """Returns the snapshot's folder. Files are fetched one at a time, because Ctrl-C would wait for other threads."""
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(repo, file)) for file in files]
    return paths[-1].parents[files[-1].count("/")]
