"""Turns the `draft` option into loaded drafts."""

import os
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

from tokenleap.backends import backend_for
from tokenleap.backends.interface import Backend, Precision
from tokenleap.checkpoints.checkpoint import Checkpoint, Source, open_checkpoint
from tokenleap.checks import check_choice, shown
from tokenleap.drafters.block import BlockDraft, BlockDrafter
from tokenleap.drafters.eagle3 import Eagle3Draft
from tokenleap.drafters.lookup import LookupDraft
from tokenleap.drafters.model_draft import ModelDraft
from tokenleap.drafters.mtp import MtpDraft, is_mtp_draft
from tokenleap.drafters.pairs import (
    UNIVERSAL,
    UNIVERSAL_DOWNLOAD,
    Candidate,
    base_models_pair,
    candidates,
    known_choices,
    with_trained,
)
from tokenleap.drafters.protocol import Draft, Drafter, DrafterContext
from tokenleap.drafters.trained import trained_for
from tokenleap.errors import DraftError, OptionError, TokenleapError
from tokenleap.models.drafts.block.formats import is_block_draft
from tokenleap.models.drafts.eagle3.formats import is_eagle
from tokenleap.models.loading import QUANTS, Model, build_model, identity_of
from tokenleap.reporting import log

DraftChoice: TypeAlias = Source | Draft | Model
DraftOption: TypeAlias = DraftChoice | Sequence[DraftChoice] | None

NAMED: dict[str, Draft] = {"lookup": LookupDraft()}  # These drafts need no checkpoint.
DRAFT_WORDS = ("auto", "none", "mtp", "universal", *NAMED)  # Any other choice is a path or a repo.

# The drafts that came with each target, by name and quantisation, so that all its engines share one copy.
_found: WeakKeyDictionary[Model, dict[tuple[str, str], Draft | None]] = WeakKeyDictionary()
# A small model is no part of any target, so all targets share one copy for as long as one of them uses it.
_small_models: WeakValueDictionary[Hashable, ModelDraft] = WeakValueDictionary()
_locks: "WeakValueDictionary[Hashable, threading.RLock]" = WeakValueDictionary()
_making_a_lock = threading.Lock()


def load_draft(draft: Source, *, quant: str = "q8_0", device: str = "cpu") -> Draft:
    """Loads a draft from a hub repo, `repo:QUANT`, a folder or a `.gguf` file. Its kind is detected."""
    return _load(draft, check_choice("quant", quant, QUANTS), backend_for(device), remote=False)


def _load(source: Source, quant: str, backend: Backend, remote: bool, *, automatic: bool = False) -> Draft:
    checkpoint = open_checkpoint(source)
    if is_eagle(checkpoint):
        return Eagle3Draft(checkpoint, backend, Precision(quant, quant))
    if is_block_draft(checkpoint):
        draft = BlockDraft(checkpoint, backend, quant, remote=remote)
        draft.identity = identity_of(checkpoint, quant)
        return draft
    if is_mtp_draft(checkpoint):
        return MtpDraft(checkpoint, backend, Precision(quant, quant))
    return _small_model(checkpoint, quant, backend, automatic)


def _small_model(checkpoint: Checkpoint, quant: str, backend: Backend, automatic: bool) -> ModelDraft:
    key = (checkpoint.name, identity_of(checkpoint, quant), backend.device, automatic)
    with _lock_for(key):
        if (draft := _small_models.get(key)) is None:
            draft = _small_models[key] = ModelDraft(build_model(checkpoint, backend, quant), automatic=automatic)
        return draft


def _lock_for(subject: Hashable) -> "threading.RLock":
    """Each subject has its own, so that loading one draft holds up no other."""
    with _making_a_lock:
        return _locks.setdefault(subject, threading.RLock())


def draft_choices(option: DraftOption) -> list[DraftChoice]:
    choices: list[Any] = list(option) if isinstance(option, list | tuple) else ["none" if option is None else option]
    for choice in choices:
        if not isinstance(choice, str | os.PathLike | Draft | Model) or choice == "":
            raise OptionError(
                "draft must be auto, none, lookup, mtp, universal, a path, a repo or a list of these, "
                f"not {shown(choice)}"
            )
    return [choice for choice in dict.fromkeys(choices) if choice != "none"]


def start_drafters(option: DraftOption, quant: str | None, ctx: DrafterContext) -> list[Drafter]:
    """The cheapest drafter comes first, so that a costly one sees the others' proposals. Their names are distinct."""
    choices = draft_choices(option)
    drafters = [_drafter(choice, quant, ctx) for choice in choices if choice != "auto"]
    if "auto" in choices:
        drafters += [] if "mtp" in choices else _automatic(quant, ctx, or_universal="universal" not in choices)
        if "lookup" not in choices:
            drafters.append(NAMED["lookup"].drafter(ctx))
    if ctx.draft_device and not any(isinstance(drafter, BlockDrafter) for drafter in drafters):
        log.warning("draft_device has no effect without a DFlash or DSpark draft")
    names = [drafter.name for drafter in drafters]
    for index, drafter in enumerate(drafters):
        if earlier := names[:index].count(drafter.name):
            drafter.name += str(earlier + 1)
    return sorted(drafters, key=lambda drafter: drafter.relative_cost)


def _drafter(choice: DraftChoice, quant: str | None, ctx: DrafterContext) -> Drafter:
    target = ctx.target
    if isinstance(choice, str) and choice in NAMED:
        choice = NAMED[choice]
    elif choice == "mtp":
        heads = [candidate for candidate in candidates(target.checkpoint) if candidate.is_mtp]
        if not heads:
            raise DraftError(
                f"the files of {target.name} have no multi-token prediction head; name a file that has, or use auto"
            )
        with _lock_for(target):
            choice = _shared(heads[0], quant, target, bool(ctx.draft_device))
    elif choice == "universal":
        with _lock_for(target):
            choice = _shared(UNIVERSAL, quant, target, remote=False)
    elif isinstance(choice, Model):
        choice = ModelDraft(choice)
    elif not isinstance(choice, Draft):
        choice = _load(choice, quant or target.quant, target.backend, bool(ctx.draft_device))
    if choice.device not in (None, target.backend.device):
        raise DraftError(
            f"{choice.name} is on {choice.device} and its target on {target.backend.device}; load both on one device"
        )
    return _start(choice, ctx)


def _start(draft: Draft, ctx: DrafterContext) -> Drafter:
    drafter = draft.drafter(ctx)
    drafter.identity = draft.identity
    return drafter


def _automatic(quant: str | None, ctx: DrafterContext, *, or_universal: bool) -> list[Drafter]:
    """The first candidate that works. Only a target's first engine reports on them."""
    target = ctx.target
    if or_universal:
        known = known_choices(target.checkpoint, target.bytes_per_pass, UNIVERSAL)
    else:
        known = candidates(target.checkpoint)
    known = with_trained(trained_for(target.network, target.backend), known)
    base = base_models_pair(target.checkpoint) if known in ([], [UNIVERSAL]) else None
    with _lock_for(target):
        if base and target not in _found:
            log.info("%s seems to be made from %s; to try that model's draft, name %s", target.name, *base[:2])
        if not known and or_universal and target not in _found:
            log.info(
                "no draft is known for %s, and it is too small to gain from the universal one; drafting by lookup",
                target.name,
            )
        found = _found.setdefault(target, {})
        for candidate in known:
            key = _key(candidate, quant, target)
            if key in found:
                if draft := found[key]:
                    return [_start(draft, ctx)]
                continue
            if candidate is UNIVERSAL:
                log.info(
                    "%s has no draft of its own, so it gets the universal one (%s)", target.name, UNIVERSAL_DOWNLOAD
                )
            try:
                drafter = _start(_shared(candidate, quant, target, bool(ctx.draft_device)), ctx)
            except TokenleapError as error:
                found[key] = None
                alone = "by lookup alone, " * (candidate is known[-1])
                log.warning("drafting %swithout %s: %s", alone, candidate.name, error)
            else:
                log.info("drafting with %s (%s) and lookup", *key)
                if candidate.without_thinking:
                    log.info("that draft was trained without thinking, so it gains less while the model reasons")
                return [drafter]
    return []


def known_draft(target: Model) -> tuple[str, Draft] | None:
    """What `auto` would use beside lookup if no draft had been trained for the target, and its name."""
    for candidate in known_choices(target.checkpoint, target.bytes_per_pass, UNIVERSAL):
        with suppress(TokenleapError), _lock_for(target):
            name = "the universal draft" if candidate is UNIVERSAL else candidate.name
            return name, _shared(candidate, None, target, remote=False)
    return None


def _shared(candidate: Candidate, quant: str | None, target: Model, remote: bool) -> Draft:
    found, key = _found.setdefault(target, {}), _key(candidate, quant, target)
    if draft := found.get(key):
        return draft
    if candidate.fetch is None:
        draft = MtpDraft(target.checkpoint, target.backend, Precision(key[1], key[1]))
    else:
        draft = _load(candidate.fetch(), key[1], target.backend, remote, automatic=True)
    found[key] = draft
    return draft


def _key(candidate: Candidate, quant: str | None, target: Model) -> tuple[str, str]:
    return candidate.name, quant or candidate.quant or target.quant
