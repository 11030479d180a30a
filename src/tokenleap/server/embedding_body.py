"""What the routes that embed and rerank have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tokenleap.backends.interface import Floats
from tokenleap.engine.embedding import EmbeddingCore, EmbeddingJob
from tokenleap.models.encoders.kinds import Kind
from tokenleap.server.errors import ApiError
from tokenleap.server.protocol import Json, ModelBody, Timing

MAX_TEXTS = 1 << 14
MAX_NUMBERS = 1 << 24  # Each takes about 22 bytes of JSON.


class EncoderBody(ModelBody):
    """For a route that runs an embedding or reranking model."""

    needs: ClassVar[Kind] = "embedding"
    max_bytes: ClassVar[int] = 16 << 20  # Clients send a whole collection in one request.
    remedy: ClassVar[str] = "shorten it, or set truncate to true"

    def job(self, core: EmbeddingCore) -> EmbeddingJob:
        raise NotImplementedError

    def reply(self, job: EmbeddingJob, name: str, timing: Timing) -> Json | list[Json]:
        raise NotImplementedError


def check_size(texts: Sequence[object], dimensions: int) -> None:
    if len(texts) * dimensions > MAX_NUMBERS:
        raise ApiError(
            f"the vectors would have more than the limit of {MAX_NUMBERS:,} numbers; "
            f"send at most {MAX_NUMBERS // dimensions:,} texts at a time",
            "input",
        )


def listed(vector: Floats) -> Any:
    """The vector for `json_text`, which then holds only one as a list at a time."""
    return vector.tolist
