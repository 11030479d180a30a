"""How the routes get hold of a model, and the case of a server that has only one."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple, Protocol, TypeAlias

from tokenleap.engine.core import EngineCore
from tokenleap.engine.embedding_worker import EmbeddingWorker
from tokenleap.engine.text_model import TextModel
from tokenleap.models.encoders.kinds import Kind
from tokenleap.models.encoders.loading import Encoder
from tokenleap.server.models.cards import Card, card_of, card_of_core
from tokenleap.server.models.footprint import encoder_bytes, model_bytes
from tokenleap.server.worker import Worker


class ChatModel(NamedTuple):
    text: TextModel
    worker: Worker

    @property
    def num_cores(self) -> int:
        return self.worker.num_cores

    @property
    def failure(self) -> Exception | None:
        return self.worker.failure


Resident: TypeAlias = ChatModel | EmbeddingWorker


class Loaded(NamedTuple):
    card: Card
    num_bytes: int  # It takes this much memory, apart from its caches.
    device: str
    seconds_left: float = math.inf  # It leaves after this long with no request, or sooner if the room is needed.


def loaded_core(core: EngineCore) -> Loaded:
    target = core.target
    return Loaded(card_of_core(core), model_bytes(target.checkpoint, target.quant), target.backend.device)


def loaded_encoder(encoder: Encoder, quant: str) -> Loaded:
    return Loaded(card_of(encoder.checkpoint, quant, None), encoder_bytes(encoder), encoder.backend.device)


class Models(Protocol):
    """Only the event loop's thread may use it. A `name` is whatever a request had as its `model`."""

    @property
    def only(self) -> Card | None:
        """A server that was started with one model gives that for any name."""

    @property
    def num_cores(self) -> int: ...

    @property
    def failure(self) -> Exception | None:
        """It is set if the server can answer nothing."""

    async def listed(self) -> Sequence[Card]: ...

    async def find(self, name: object, kind: Kind | None = None) -> Card:
        """Raises ApiError if there is no such model. `kind` only serves a request that names none."""

    def holding(self, card: Card, keep_alive: float | None = None) -> AbstractAsyncContextManager[Resident]:
        """Loads the model if need be, and keeps it until the block ends.

        From then on it stays for `keep_alive` seconds after each request.
        """

    async def dismiss(self, card: Card) -> bool:
        """Makes the model leave as soon as it has no request. Returns False if it never leaves."""

    def loaded(self) -> Sequence[Loaded]: ...


class OneModel:
    """It was loaded before the server started, and stays."""

    def __init__(self, loaded: Loaded, resident: Resident, alias: str | None) -> None:
        self.only = loaded.card.under(alias)
        self._loaded, self._resident = loaded._replace(card=self.only), resident

    @property
    def num_cores(self) -> int:
        return self._resident.num_cores

    @property
    def failure(self) -> Exception | None:
        return self._resident.failure

    async def listed(self) -> Sequence[Card]:
        return [self.only]

    async def find(self, name: object, kind: Kind | None = None) -> Card:
        return self.only

    @asynccontextmanager
    async def holding(self, card: Card, keep_alive: float | None = None) -> AsyncIterator[Resident]:
        yield self._resident

    async def dismiss(self, card: Card) -> bool:
        return False

    def loaded(self) -> Sequence[Loaded]:
        return [self._loaded]
