"""`tokenleap pull`, `list` and `rm`: the models on this machine."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenleap.cli import piped
from tokenleap.cli.flags import JsonFlag, ModelArgument
from tokenleap.cli.terminal import print_json, print_table
from tokenleap.errors import CheckpointError, OptionError, TokenleapError
from tokenleap.reporting import format_bytes, log, printable

if TYPE_CHECKING:
    from tokenleap.checkpoints.downloads import Deletion, Download


def pull(model: ModelArgument) -> None:
    """Download a model and the draft that it would get, so that they run without the network."""
    from tokenleap.checkpoints.checkpoint import open_checkpoint
    from tokenleap.checkpoints.config import Config
    from tokenleap.drafters.pairs import choices_unloaded
    from tokenleap.models.families.registry import check_target, is_draft

    def vet(config: Config, files: Collection[str]) -> None:
        if not is_draft(config):
            check_target(config, files)

    checkpoint, draft = open_checkpoint(model, vet), None
    for candidate in [] if _is_draft(checkpoint) else choices_unloaded(checkpoint):
        try:
            if candidate.fetch:
                open_checkpoint(candidate.fetch())
        except CheckpointError as error:
            log.warning("without %s: %s", candidate.name, error)
        else:
            draft = candidate.name
            break
    print(printable(f"{model} is on disk" + (f", and drafts with {draft}" if draft else "")))


def list_models(json: JsonFlag = False) -> None:
    """List the models that are on disk and can be run, with the draft that each would get."""
    from tokenleap.checkpoints.downloads import downloads

    found = downloads()
    rows = [row for each in found if (row := _described(each))]
    if json:
        return print_json({"models": rows})
    cells = [(r["name"], r["draft"], format_bytes(r["bytes"]), format_bytes(r["packed_bytes"])) for r in rows]
    print_table([("NAME", "DRAFT", "SIZE", "PACKED"), *cells], left=2)
    if others := len(found) - len(rows):
        log.info("%d more cannot be run, or are incomplete; tokenleap inspect NAME says why", others)
    return None


def rm(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub repo, or repo:QUANT or repo:FILE for one file.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete a downloaded model, and its packed weights."""
    from tokenleap.backends.cpu import packed_cache

    deletion = _deletion_of(model)
    packed = {path: status.st_size for path, status in packed_cache.made_from(deletion.sizes)}
    freed = format_bytes(deletion.freed + sum(packed.values()))
    listing = printable(_listing(deletion.folder, deletion.sizes) + _listing(packed_cache.folder(), packed))
    if not yes:
        typer.echo(listing, err=True, nl=False)
        question = f"Deleting these files frees {freed}. The Hugging Face cache is one that other programs share."
        if not piped.is_terminal():
            raise OptionError(f"{question} Add --yes to delete them")
        if not typer.confirm(f"{question} Delete them?", err=True):
            raise typer.Exit(1)
    deletion.carry_out()
    for path in packed:
        path.unlink(missing_ok=True)
    print(f"{listing if yes else ''}deleted {printable(model)}: {freed}")


def _deletion_of(model: str) -> "Deletion":
    from tokenleap.checkpoints import hub, ollama
    from tokenleap.checkpoints.downloads import hint_for, plan_deletion

    name = hub.parse_name(model)
    if name and name.revision:
        raise OptionError("rm deletes a model from every revision; leave the revision out")
    if name and (deletion := plan_deletion(name)):
        return deletion
    if ollama.find(model):
        raise OptionError(f"{model} is ollama's; delete it with ollama rm")
    whole = (
        f", and tokenleap rm {name.repo} deletes the whole repo" if name and hub.repo_folder(name.repo).exists() else ""
    )
    raise CheckpointError(hint_for(model) or f"{model} is not among the downloads; tokenleap list shows them{whole}")


def _listing(folder: Path, sizes: dict[Path, int]) -> str:
    """Each file under its folder, which is left out if it has none."""
    lines = [f"{format_bytes(size):>12}  {path.relative_to(folder)}\n" for path, size in sorted(sizes.items())]
    target = f" (a link to {folder.readlink()})" if folder.is_symlink() else ""
    return "".join([f"In {folder}{target}:\n", *lines]) if lines else ""


def _is_draft(checkpoint: Any) -> bool:
    from tokenleap.drafters.mtp import is_mtp_draft
    from tokenleap.models.drafts.eagle3.formats import is_eagle
    from tokenleap.models.families.registry import is_draft

    return is_draft(checkpoint.config) or is_eagle(checkpoint) or is_mtp_draft(checkpoint)


def _described(download: "Download") -> dict[str, Any] | None:
    from dataclasses import replace

    from tokenleap.backends.cpu import packed_cache
    from tokenleap.checkpoints.checkpoint import open_checkpoint
    from tokenleap.drafters.pairs import choices_unloaded

    try:
        checkpoint = replace(open_checkpoint(download.path), name=download.name)
        choices = ["(it is a draft)"] if _is_draft(checkpoint) else [c.name for c in choices_unloaded(checkpoint)]
    except TokenleapError:
        return None
    return {
        "name": download.name,
        "draft": [*choices, "lookup"][0],
        "bytes": download.size,
        "packed_bytes": sum(status.st_size for _, status in packed_cache.made_from(download.weights)),
        "path": str(download.path),
    }
