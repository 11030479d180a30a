"""Guards the output folder: it appears whole, and takes another's place only when asked to."""

import os
from pathlib import Path

from tokenleap.checkpoints.checkpoint import Source
from tokenleap.checkpoints.config import read_config
from tokenleap.errors import OptionError
from tokenleap.models.drafts.block.formats import FORMAT_KEY

_OWN_FILES = {"config.json", "model.safetensors", "README.md", "dspark-BF16.gguf", "dflash-BF16.gguf"}


def check_output(output: Source, overwrite: bool) -> Path:
    if not isinstance(output, str | os.PathLike) or not str(output):
        raise OptionError(f"output must be the path of a folder, not {output!r:.80}")
    path = Path(output).expanduser().resolve()
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        if not path.is_dir() or FORMAT_KEY not in read_config(path / "config.json", optional=True):
            raise OptionError(f"{path} exists, and is not a draft that tokenleap trained; choose another output")
        if others := sorted({file.name for file in path.iterdir()} - _OWN_FILES):
            raise OptionError(f"{path} holds {others[0]}, which would be lost; move it, or choose another output")
        if not overwrite:
            raise OptionError(f"{path} already holds a draft; choose another output, or give overwrite")
    return path


def put_in_place(made: Path, output: Path, overwrite: bool) -> None:
    """An earlier draft moves beside `made`, and so goes when the run's folder does."""
    check_output(output, overwrite)  # hours may have passed
    if output.exists():
        output.rename(made.with_name(f"replaced-{output.stat().st_mtime_ns}"))
    made.rename(output)
