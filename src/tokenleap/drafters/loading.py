"""Turns the `draft` option into loaded drafts."""

import os
import threading
from collections.abc import Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from tokenleap.backends import backend_for
from tokenleap.backends.interface import Precision
from tokenleap.checkpoints.checkpoint import Source, open_checkpoint
from tokenleap.checks import check_choice
from tokenleap.drafters.lookup import LookupDraft
from tokenleap.drafters.pairs import known_pair
from tokenleap.drafters.protocol import Draft, Drafter, Host
from tokenleap.drafters.small_model import SmallModelDraft
from tokenleap.errors import DraftError, OptionError, TokenleapError
from tokenleap.models.loading import QUANTS, Model, build_model
from tokenleap.reporting import log

DraftChoice: TypeAlias = Source | Draft | Model
DraftOption: TypeAlias = DraftChoice | Sequence[DraftChoice] | None

# What `auto` found for each target, so that all its engines share one copy.
_found: WeakKeyDictionary[Model, dict[str | None, Draft | None]] = WeakKeyDictionary()
_finding = threading.Lock()


def load_draft(draft: Source, *, quant: str = "q8_0", device: str = "cpu") -> Draft:
    """Loads a draft from a hub repo, `repo:QUANT`, a folder or a `.gguf` file. Its kind is detected."""
    check_choice("quant", quant, QUANTS)
    backend = backend_for(device)
    return SmallModelDraft(build_model(open_checkpoint(draft), backend, Precision(quant, quant)))


def draft_choices(option: DraftOption) -> list[DraftChoice]:
    choices: list[Any] = list(option) if isinstance(option, list | tuple) else ["none" if option is None else option]
    for choice in choices:
        if not isinstance(choice, str | os.PathLike | Draft | Model) or choice == "":
            raise OptionError(
                f"draft must be auto, none, lookup, mtp, a path, a repo or a list of these, not {choice!r:.80}"
            )
    return [choice for choice in dict.fromkeys(choices) if choice != "none"]


def start_drafters(option: DraftOption, quant: str | None, host: Host) -> list[Drafter]:
    """Cheapest first, so that a costly drafter can see what is already on offer. Their names are distinct."""
    choices = draft_choices(option)
    drafters = [_drafter(choice, quant, host) for choice in choices if choice != "auto"]
    if "auto" in choices:
        drafters += _automatic(quant, host)
        if "lookup" not in choices:
            drafters.append(LookupDraft().drafter(host))
    names = [drafter.name for drafter in drafters]
    for index, drafter in enumerate(drafters):
        if earlier := names[:index].count(drafter.name):
            drafter.name += str(earlier + 1)
    return sorted(drafters, key=lambda drafter: drafter.relative_cost)


def _drafter(choice: DraftChoice, quant: str | None, host: Host) -> Drafter:
    target = host.target
    if choice == "lookup":
        choice = LookupDraft()
    elif choice == "mtp":
        raise DraftError(f"{target.name} has no multi-token prediction head; use draft=auto")
    elif isinstance(choice, Model):
        choice = SmallModelDraft(choice)
    elif not isinstance(choice, Draft):
        choice = load_draft(choice, quant=quant or target.quant, device=target.backend.device)
    return choice.drafter(host)


def _automatic(quant: str | None, host: Host) -> list[Drafter]:
    with _finding:
        found = _found.setdefault(host.target, {})
        if quant not in found:
            found[quant] = _find(quant, host)
        draft = found[quant]
    return [draft.drafter(host)] if draft else []


def _find(quant: str | None, host: Host) -> Draft | None:
    target = host.target
    pair = known_pair(target.checkpoint.aliases)
    if pair is None:
        log.info("no draft is known for %s; drafting by lookup", target.name)
        return None
    try:
        draft = load_draft(pair.draft, quant=quant or pair.quant, device=target.backend.device)
        draft.drafter(host)
    except TokenleapError as error:
        log.warning("drafting by lookup alone, without %s: %s", pair.draft, error)
        return None
    log.info("drafting with %s (%s) and lookup", pair.draft, quant or pair.quant)
    return draft
