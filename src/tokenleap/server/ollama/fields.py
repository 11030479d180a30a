"""What ollama's bodies have in common: `options` and `keep_alive`."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from tokenleap.server.durations import seconds_in
from tokenleap.server.models.cards import Card
from tokenleap.server.protocol import Json, ModelBody
from tokenleap.server.sampling_fields import SampledBody

# These say how ollama is to run a model, and change no answer.
_RUNNER = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "draft_num_predict", "use_mmap", "use_mlock"),
    *("numa", "low_vram", "f16_kv"),
)


class OllamaOptions(SampledBody):
    """It takes every field with which the other routes say how tokens are picked."""

    harmless: ClassVar[tuple[str, ...]] = (*SampledBody.harmless, *_RUNNER)
    neutral: ClassVar[Json] = SampledBody.neutral | {
        **{"mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "tfs_z": 1, "penalize_newline": True},
    }
    num_ctx: int = Field(default=0, description="The context is the server's, whatever this says.")


class OllamaBody(ModelBody):
    refused: ClassVar[tuple[str, ...]] = ("cache_salt",)  # It would promise privacy, and belongs in `options`.
    keep_alive: Annotated[float, BeforeValidator(seconds_in, float | str)] | None = None
    options: OllamaOptions = OllamaOptions()

    def stay_seconds(self) -> float | None:
        return self.keep_alive

    def echoed(self, name: str) -> Any:
        """A reply has the model's name as the request had it."""
        return self.model if self.model and isinstance(self.model, str) and len(self.model) < 1024 else name


def tagged(card: Card) -> str:
    """ollama's names always have a tag, and clients add `latest` before they look one up."""
    return card.name if ":" in card.name else f"{card.name}:latest"
