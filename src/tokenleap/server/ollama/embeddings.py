"""The bodies and replies of /api/embed, and of the older /api/embeddings."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from tokenleap.engine.embedding import EmbeddingCore, EmbeddingJob
from tokenleap.server.embedding_body import MAX_TEXTS, EncoderBody, check_size, listed
from tokenleap.server.models.cards import Card
from tokenleap.server.ollama.fields import OllamaBody
from tokenleap.server.ollama.writers import nanoseconds
from tokenleap.server.protocol import Json, Listed, Timing


def _texts(given: Any) -> Any:
    return [given] * bool(given) if isinstance(given, str) else given


class EmbedBody(OllamaBody, EncoderBody):
    remedy: ClassVar[str] = "shorten it, or leave truncate at true"
    input: Annotated[Listed[str], Field(max_length=MAX_TEXTS), BeforeValidator(_texts, str | list[str])] = []
    truncate: bool = True
    dimensions: int = Field(default=0, ge=0, description="0, or more than the model has, keeps all.")

    def is_empty(self) -> bool:
        return not self.input

    def empty_reply(self, card: Card, *, unloaded: bool) -> Json:
        return {"model": self.echoed(card.name), "embeddings": []}

    def job(self, core: EmbeddingCore) -> EmbeddingJob:
        dimensions = min(self.dimensions or core.encoder.dimensions, core.encoder.dimensions)
        check_size(self.input, dimensions)
        return core.embedding_job(self.input, dimensions=dimensions, normalize=True, truncate=self.truncate)

    def reply(self, job: EmbeddingJob, name: str, timing: Timing) -> Json:
        return {
            "model": self.echoed(name),
            "embeddings": [*map(listed, job.result)],
            "total_duration": nanoseconds(timing.seconds),
            "load_duration": nanoseconds(timing.load_seconds),
            "prompt_eval_count": job.num_tokens,
        }


class OlderEmbeddingBody(OllamaBody, EncoderBody):
    """As in ollama, its vector is not scaled to unit length, and its text is never cut."""

    remedy: ClassVar[str] = "shorten it, or use /api/embed, which cuts it"
    prompt: str = ""

    def is_empty(self) -> bool:
        return not self.prompt

    def empty_reply(self, card: Card, *, unloaded: bool) -> Json:
        return {"embedding": []}

    def job(self, core: EmbeddingCore) -> EmbeddingJob:
        return core.embedding_job([self.prompt], normalize=False)

    def reply(self, job: EmbeddingJob, name: str, timing: Timing) -> Json:
        return {"embedding": listed(job.result[0])}
