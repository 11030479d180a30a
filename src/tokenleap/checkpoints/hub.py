"""Turns a model's name into local files. Files that are already downloaded are used without a network request."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeAlias

from tokenleap.checkpoints import hub_names, ollama
from tokenleap.checkpoints.config import Config, read_config
from tokenleap.checkpoints.gguf_choice import DEFAULT_QUANT, choose_gguf, models_among, split_parts
from tokenleap.checkpoints.hub_names import HubName
from tokenleap.checkpoints.safetensors_files import INDEX, weight_files
from tokenleap.checkpoints.snapshots import Snapshot, snapshot_at, snapshots_of
from tokenleap.errors import CheckpointError, first_line
from tokenleap.reporting import log

Vet: TypeAlias = Callable[[Config], bool] | None
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_CONFIG_FILES = ["config.json", "generation_config.json", "tokenizer*.json", *_TEMPLATE_FILES, INDEX]
_CONFIG_FILES.append("mask_embedding.pt")  # never opened: a draft that has it is refused


def fetch(text: str, vet: Vet = None) -> Path:
    """A folder or a GGUF file: from the hub's cache, else from ollama's, else downloaded.

    `vet` gets a safetensors model's config first, and may raise to avoid downloading the weights. It returns whether
    that model needs a tokenizer.
    """
    name = hub_names.parse(text)
    with _fetch_errors(text):
        if found := (name and _cached(name, vet)) or ollama.find(text):
            return found
        if name:
            return _download(name, vet)
    raise CheckpointError(
        f"no such file or folder: {text} (a hub model is written owner/repo or owner/repo:QUANT, "
        "and one that ollama has pulled name:tag)"
    )


def fetch_file(snapshot: Snapshot, file: str) -> Path:
    """From the snapshot's own commit."""
    name = HubName(snapshot.repo, snapshot.commit)
    with _fetch_errors(f"{snapshot.repo}/{file}"):
        _announce(f"{file} from {snapshot.repo}", snapshot, [file], snapshot.listing() or {})
        return _download_files(name, [file]) / file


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


def _cached(name: HubName, vet: Vet) -> Path | None:
    snapshots = snapshots_of(name.repo, name.revision)
    with_weights = [snapshot for snapshot in snapshots if name.choice is None and _has_weights(snapshot.folder)]
    if not with_weights:
        return _cached_gguf(name, snapshots)
    snapshot = with_weights[0]
    if _lacks_files(snapshot):
        try:
            with _fetch_errors(name.repo):
                return _download(name._replace(revision=snapshot.commit), vet)
        except CheckpointError:  # offline, what is there may do
            if vet and not (snapshot.folder / "tokenizer.json").exists():
                raise
    return snapshot.folder


def _has_weights(folder: Path) -> bool:
    with suppress(OSError, CheckpointError):
        weights = weight_files(folder)
        return bool(weights) and all(path.exists() for path in [*weights, folder / "config.json"])
    return False


def _lacks_files(snapshot: Snapshot) -> bool:
    """Another program may have fetched only the files that it reads."""
    folder = snapshot.folder
    if (listing := snapshot.listing()) is not None:
        return not all((folder / file).exists() for file in _config_files(listing))
    architectures = str(read_config(folder / "config.json").get("architectures"))
    if any(word in architectures for word in ("Draft", "Spark", "Eagle")):
        return False  # a draft has no tokenizer
    has_template = "chat_template" in read_config(folder / "tokenizer_config.json", optional=True) or any(
        (folder / file).exists() for file in _TEMPLATE_FILES
    )
    return not has_template or not all((folder / file).exists() for file in ("tokenizer.json", "tokenizer_config.json"))


def _cached_gguf(name: HubName, snapshots: list[Snapshot]) -> Path | None:
    """With no choice, the default quantisation if it is there, or else the only one that is."""
    on_disk = [file for snapshot in snapshots for file in snapshot.gguf_files()]
    if not (name.choice or "").lower().endswith(".gguf"):  # a draft is not to be taken for its repo's model
        models = models_among([*on_disk, *(file for snapshot in snapshots for file in snapshot.listing() or ())])
        on_disk = [file for file in on_disk if file in models]
    with suppress(CheckpointError):
        file = choose_gguf(on_disk, name.choice, name.repo, default=DEFAULT_QUANT)
        paths = (snapshot.folder / file for snapshot in snapshots)
        return next((path for path in paths if all(part.exists() for part in split_parts(path))), None)
    return None


def _download(name: HubName, vet: Vet) -> Path:
    from huggingface_hub import HfApi

    info = HfApi().model_info(name.repo, revision=name.revision, timeout=20, files_metadata=True)
    sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or []}
    snapshot = snapshot_at(name.repo, str(info.sha))
    snapshot.save_listing(sizes)  # later starts then need no request
    weights = [file for file in sizes if file.endswith(".safetensors") and "/" not in file]
    if name.choice is None and weights and "config.json" in sizes:
        folder = _download_files(name, _config_files(sizes))
        if vet and vet(read_config(folder / "config.json")) and "tokenizer.json" not in sizes:
            raise CheckpointError(f"{name.repo} has no tokenizer.json; use a GGUF file of the model")
        if INDEX in sizes:
            weights = [path.name for path in weight_files(folder)]
        elif "model.safetensors" in weights:
            weights = ["model.safetensors"]
        _announce(name.repo, snapshot, weights, sizes)
        return _download_files(name, weights)
    first = choose_gguf(sizes, name.choice, name.repo, default=DEFAULT_QUANT)
    parts = [part.as_posix() for part in split_parts(Path(first))]
    _announce(f"{first} from {name.repo}", snapshot, parts, sizes)
    return _download_files(name, parts) / first


def _config_files(listing: Mapping[str, int]) -> list[str]:
    return [file for file in listing if "/" not in file and any(fnmatchcase(file, each) for each in _CONFIG_FILES)]


def _announce(what: str, snapshot: Snapshot, files: list[str], sizes: Mapping[str, int]) -> None:
    if missing := [file for file in files if not (snapshot.folder / file).exists()]:
        size = sum(sizes.get(file, 0) for file in missing)
        amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB" if size else "size unknown"
        log.info("downloading %s (%s)", what, amount)


def _download_files(name: HubName, files: list[str]) -> Path:
    """Returns the snapshot's folder. Files are fetched one at a time, because Ctrl-C would wait for other threads."""
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(name.repo, file, revision=name.revision)) for file in files]
    return paths[-1].parents[files[-1].count("/")]
