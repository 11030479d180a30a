"""The names that a server answers to. A request's `model` is only ever compared with them."""

import asyncio
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeAlias

from tokenleap.api.installed import open_download
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.downloads import Download, downloads
from tokenleap.checkpoints.hub import without_host
from tokenleap.checks import shown
from tokenleap.errors import OptionError, TokenleapError
from tokenleap.models.encoders.kinds import Kind
from tokenleap.server.errors import ApiError
from tokenleap.server.models.cards import Card

_MAX_NAMED = 100  # An error names at most this many models.


Entries: TypeAlias = Mapping[Card, Callable[[], Checkpoint]]  # Each model's card has a function that opens it.


class Catalog(Protocol):
    """If a model's files change, its name gets another card."""

    @property
    def entries(self) -> Entries: ...

    async def refresh(self) -> None: ...


class NamedModels:
    """The models on the command line."""

    def __init__(self, entries: Entries) -> None:
        self.entries = entries
        names = [_comparable(each.name) for each in entries]
        if twice := next((each for each in entries if names.count(_comparable(each.name)) > 1), None):
            raise OptionError(f"two of the models have the name {twice.name}; rename one, or leave it out")

    async def refresh(self) -> None:
        pass


class DownloadedModels:
    """The models that `tokenleap list` shows, apart from drafts. Only one that is new or has changed is opened."""

    def __init__(self, describe: Callable[[Checkpoint], Card]) -> None:
        self._describe = describe
        self._known: dict[Hashable, Card | None] = {}
        self._scanning = asyncio.Lock()
        self._num_begun = self._last_ended = 0
        self.entries = self._scan(quiet=False)

    async def refresh(self) -> None:
        """Returns after a scan that began after the call. All who wait meanwhile share it."""
        earlier = self._num_begun
        async with self._scanning:
            if self._last_ended <= earlier:
                self._num_begun += 1
                self.entries = await asyncio.to_thread(self._scan, quiet=True)
                self._last_ended = self._num_begun

    def _scan(self, *, quiet: bool) -> Entries:
        found, known = {_stamp(each): each for each in downloads(quiet=quiet)}, self._known
        self._known = known = {key: known[key] if key in known else self._card(each) for key, each in found.items()}
        return {card: partial(open_download, found[key]) for key, card in known.items() if card}

    def _card(self, download: Download) -> Card | None:
        with suppress(TokenleapError, OSError):
            return self._describe(open_download(download))
        return None


def _stamp(download: Download) -> Hashable:
    """It changes when a file of the model does."""
    files, stamp = download.weights, list[object]([download.name, download.path])
    with suppress(OSError):
        if download.pulled:
            files = [*download.pulled.blobs.values()]
        elif download.path.is_dir():
            files = sorted(download.path.iterdir())
        for file in filter(os.path.exists, files):
            stamp += [file, (status := file.stat()).st_size, status.st_mtime_ns]
    return tuple(stamp)


def matching(cards: Sequence[Card], name: object, kind: Kind | None) -> Card | None:
    """A request that names no model gets the only one of the kind that it needs, if there is only one."""
    if name in (None, ""):
        fitting = [each for each in cards if kind in (None, each.kind)]
        return fitting[0] if len(fitting) == 1 else None
    if not isinstance(name, str):
        raise ApiError("model must be a string", "model")
    wanted = _comparable(name)
    same = [each for each in cards if each.name == name] or [each for each in cards if _comparable(each.name) == wanted]
    # A repo of GGUF files is pulled by its own name, and then listed with the file's quantisation.
    in_repo = [each for each in cards if "/" in wanted and _comparable(each.name).partition(":")[0] == wanted]
    return same[0] if same else in_repo[0] if len(in_repo) == 1 else None


def no_such_model(cards: Sequence[Card], name: object) -> ApiError:
    names = ", ".join(each.name for each in cards[:_MAX_NAMED]) + " and more" * (len(cards) > _MAX_NAMED)
    known = f"this server has {names}" if names else "this server has no models; tokenleap pull downloads one"
    if name in (None, ""):
        return ApiError(f"model is required; {known}", "model")
    error = ApiError(f"model {shown(name)} not found; {known}", "model", status=404, code="model_not_found")
    error.for_log = "no such model"
    return error


def wrong_kind(cards: Sequence[Card], card: Card, needed: Kind) -> ApiError:
    others = ", ".join([each.name for each in cards if each.kind == needed][:_MAX_NAMED])
    remedy = f"use {others}" if others else "this server has no model that does"
    return ApiError(f"{card.name} does not support {needed}, only {card.kind}; {remedy}", "model")


def _comparable(name: str) -> str:
    """ollama ignores case, takes no tag for `latest`, and puts `hf.co/` before the hub's names."""
    return without_host(name).lower().removesuffix(":latest")
