"""`tokenleap pull`, `list` and `rm`: the models on this machine."""

import shutil
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenleap.cli import piped
from tokenleap.cli.flags import JsonFlag, ModelArgument
from tokenleap.cli.terminal import print_json, print_table, printable
from tokenleap.errors import CheckpointError, OptionError, TokenleapError
from tokenleap.reporting import format_bytes, log

if TYPE_CHECKING:
    from tokenleap.checkpoints.downloads import Download


def pull(model: ModelArgument) -> None:
    """Download a model and the draft that it would get, so that they run without the network."""
    from tokenleap.checkpoints.checkpoint import open_checkpoint
    from tokenleap.checkpoints.config import Config
    from tokenleap.drafters.pairs import choices_unloaded
    from tokenleap.models.families.registry import check_target, is_draft

    def vet(config: Config) -> bool:
        return not is_draft(config) and check_target(config)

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
    print_table([("NAME", "DRAFT", "SIZE"), *((r["name"], r["draft"], format_bytes(r["bytes"])) for r in rows)], left=2)
    if others := len(found) - len(rows):
        log.info("%d more cannot be run, or are incomplete; tokenleap inspect NAME says why", others)
    return None


def rm(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub repo, or repo:QUANT for one of its files.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete a downloaded model, and its packed weights."""
    from tokenleap.backends.cpu import packed_cache
    from tokenleap.checkpoints import hub_names, ollama
    from tokenleap.checkpoints.downloads import files_of, size_of

    name = hub_names.parse(model)
    if name and name.revision:
        raise OptionError("rm deletes a model from every revision; leave the revision out")
    paths = files_of(name) if name else []
    if not name or not paths:
        if ollama.find(model):
            raise OptionError(f"{model} is ollama's; delete it with ollama rm")
        raise CheckpointError(f"{model} is not among the downloads; tokenleap list shows them")
    size = format_bytes(size_of(paths))
    question = f"{printable(model)} ({size}) is in the Hugging Face cache, which other programs share."
    if not yes and not piped.is_terminal():
        raise OptionError(f"{question} Add --yes to delete it")
    if not yes and not typer.confirm(f"{question} Delete it?", err=True):
        raise typer.Exit(1)
    packed = packed_cache.made_from([file for path in paths for file in [path, *path.rglob("*")]])
    freed = size_of([*paths, *packed])
    for path in [*packed, *paths]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    print(f"deleted {printable(model)}: {format_bytes(freed)}")


def _is_draft(checkpoint: Any) -> bool:
    from tokenleap.drafters.mtp import is_mtp_draft
    from tokenleap.models.drafts.eagle3.formats import is_eagle
    from tokenleap.models.families.registry import is_draft

    return is_draft(checkpoint.config) or is_eagle(checkpoint) or is_mtp_draft(checkpoint)


def _described(download: "Download") -> dict[str, Any] | None:
    from dataclasses import replace

    from tokenleap.checkpoints.checkpoint import open_checkpoint
    from tokenleap.drafters.pairs import choices_unloaded

    try:
        checkpoint = replace(open_checkpoint(download.path), name=download.name)
        choices = ["(it is a draft)"] if _is_draft(checkpoint) else [c.name for c in choices_unloaded(checkpoint)]
    except TokenleapError:
        return None
    return {"name": download.name, "draft": [*choices, "lookup"][0], "bytes": download.size, "path": str(download.path)}
