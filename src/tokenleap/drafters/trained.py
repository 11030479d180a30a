"""The record of the drafts that were trained on this machine, by target, from which `auto` takes the best."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenleap.backends.interface import Backend
from tokenleap.checkpoints.config import read_config
from tokenleap.errors import CheckpointError
from tokenleap.files import data_folder, replacing
from tokenleap.models.decoder import Network
from tokenleap.models.loading import Model
from tokenleap.reporting import log

_VERSION = 1
TRAINED_QUANT = "q4_0"  # A draft loses little acceptance at 4 bits, and spends most of its time reading its head.


class Trained(NamedTuple):
    path: Path
    gain: float  # This divides the speed with the draft by that of plain decoding.
    beats_known: bool  # The draft was faster than what `auto` would otherwise use.
    rival: str | None = None  # The draft raced this. Records of release 0.1.0, which had no universal draft, have None.


def fingerprint(network: Network, backend: Backend) -> str:
    """Identifies a model by its final norm, which quantisation leaves alone and a full fine-tune changes."""
    norm = backend.runtime(1).to_numpy(network.norm.weight).astype(np.float16)
    return hashlib.sha256(f"{network.sizes.layers} {network.vocab_size}".encode() + norm.tobytes()).hexdigest()[:16]


def record(target: Model, draft: Trained) -> None:
    name = hashlib.sha256(bytes(draft.path)).hexdigest()[:16]
    entry = {
        "version": _VERSION,
        "target": fingerprint(target.network, target.backend),
        **draft._asdict(),
        "path": str(draft.path),
    }
    try:
        with replacing(data_folder() / "drafts" / f"{name}.json") as file:
            file.write(json.dumps(entry, indent=2).encode())
    except OSError as error:
        log.warning("auto will not find %s, since %s cannot be written (%s)", draft.path, data_folder(), error.strerror)


def trained_for(network: Network, backend: Backend) -> list[Trained]:
    """The drafts that were trained for this target and still exist. The fastest comes first."""
    files = sorted((data_folder() / "drafts").glob("*.json"))
    drafts, own = [], fingerprint(network, backend) if files else None
    for file in files:
        try:
            entry = read_config(file)
            draft = Trained(
                Path(entry.text("path")), entry.number("gain", 0.0), entry.flag("beats_known", True), entry.get("rival")
            )
        except CheckpointError:
            continue
        if entry.get("version") == _VERSION and entry.get("target") == own and (draft.path / "config.json").exists():
            drafts.append(draft)
    return sorted(drafts, key=lambda draft: -draft.gain)
