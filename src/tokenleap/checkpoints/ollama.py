"""Finds the GGUF file of a model that ollama has pulled. Nothing is downloaded, and ollama need not run."""

import os
import re
from contextlib import suppress
from pathlib import Path

from tokenleap.checkpoints.config import read_config
from tokenleap.checkpoints.hub_names import without_host
from tokenleap.errors import CheckpointError

_REGISTRY = "registry.ollama.ai"
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where Linux's system service keeps them
_LAYER = "application/vnd.ollama.image."


def find(text: str) -> Path | None:
    """`text` is `name:tag`, `owner/name:tag` or `hf.co/owner/repo:tag`, in any case. The default tag is `latest`."""
    name, _, tag = without_host(text).lower().partition(":")
    places = [f"{_REGISTRY}/library/{name}", f"{_REGISTRY}/{name}"] if without_host(text) == text else []
    if tag or not places:  # a bare owner/repo means the hub's own weights
        places += [f"hf.co/{name}", f"huggingface.co/{name}"]
    wanted = [f"{place}/{tag or 'latest'}" for place in places]
    return next((_model_file(text, *where) for place, where in _manifests().items() if place.lower() in wanted), None)


def pulled() -> list[tuple[str, Path]]:
    """The name and the file of each model."""
    found = []
    for place, where in _manifests().items():
        name = ":".join(place.removeprefix(f"{_REGISTRY}/").removeprefix("library/").rsplit("/", 1))
        with suppress(CheckpointError):
            found.append((name, _model_file(name, *where)))
    return found


def _manifests() -> dict[str, tuple[Path, Path]]:
    """Each one's store and file, by host/owner/name/tag."""
    return {
        manifest.relative_to(store / "manifests").as_posix(): (store, manifest)
        for store in reversed(_stores())
        for manifest in (store / "manifests").glob("*/*/*/*")
    }


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(chosen)] if chosen else [Path("~/.ollama/models").expanduser(), _SERVICE_STORE]
    return [store for store in stores if os.access(store, os.R_OK)]


def _model_file(name: str, store: Path, manifest: Path) -> Path:
    listed = read_config(manifest).get("layers")
    layers = [layer for layer in listed if isinstance(layer, dict)] if isinstance(listed, list) else []
    digests = {str(layer.get("mediaType")).removeprefix(_LAYER): str(layer.get("digest")) for layer in layers}
    if "adapter" in digests:
        raise CheckpointError(f"ollama's {name} has a LoRA adapter, which is not supported; merge it into the model")
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digests.get("model", "")):
        raise CheckpointError(f"ollama has no GGUF file for {name}, as for cloud and MLX models; pull another tag")
    return store / "blobs" / digests["model"].replace(":", "-")
