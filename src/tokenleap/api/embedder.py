"""What callers hold to embed and to rerank texts."""

from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

from tokenleap.backends.interface import Floats
from tokenleap.checkpoints.checkpoint import Source
from tokenleap.checks import check_int, shown
from tokenleap.engine.embedding import EmbeddingCore, TextOrIds, TooLongError
from tokenleap.errors import OptionError, PromptError
from tokenleap.models.encoders.loading import Encoder, load_encoder


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]  # This is the text's place in the list that was given.
    score: float
    text: str


class Embedder:
    """An embedding or reranking model. Threads may share it. docs/embeddings.md has more."""

    def __init__(self, encoder: Encoder, threads: int | None = None) -> None:
        if not isinstance(encoder, Encoder):
            raise OptionError(f"an Embedder is made by Embedder.load({shown(encoder)})")
        self._encoder = encoder
        self._core = EmbeddingCore(encoder, encoder.backend.runtime(threads))

    @classmethod
    def load(cls, model: Source, *, quant: str = "q8_0", device: str = "cpu", threads: int | None = None) -> "Embedder":
        """From a hub repo, `repo:QUANT`, a folder, a `.gguf` file, or a model that ollama has pulled."""
        threads = None if threads is None else check_int("threads", threads, 1, 1024)
        return cls(load_encoder(model, quant=quant, device=device), threads)

    @property
    def kind(self) -> str:
        """Either `embedding` or `reranking`."""
        return self._encoder.kind

    @property
    def dimensions(self) -> int:
        """The length of a vector."""
        return self._encoder.dimensions

    @property
    def max_tokens(self) -> int:
        """The most tokens that the model reads at once, with the prompt, the query and the special tokens."""
        return self._encoder.max_tokens

    @property
    def prompts(self) -> dict[str, str]:
        """The model's own prompts, by name."""
        return dict(self._encoder.prompts)

    def encode(self, text: str, *, prompt_name: str | None = None, prompt: str | None = None) -> list[int]:
        """All the tokens of a text as `embed` would read it, even if they are more than `max_tokens`."""
        return self._core.tokens(text, prompt_name, prompt)

    def embed(
        self,
        texts: str | Iterable[TextOrIds],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> Floats:
        """A float32 array with a row for each text or list of token ids. One string gives one vector.

        `prompt` goes before each text. `prompt_name` chooses one of the model's, such as `query` or `document`.
        `dimensions` keeps only that many of each vector's first values.
        `normalize` then scales it to unit length; None leaves that to the model's files.
        `truncate` cuts a text that is too long, which is otherwise an error.
        """
        listed = [texts] if isinstance(texts, str) else _listed(texts)
        with _offering_to_cut():
            job = self._core.embedding_job(listed, prompt_name, prompt, dimensions, normalize, truncate)
        vectors = job.run()
        return vectors.reshape(-1) if isinstance(texts, str) else vectors

    def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """Each text with its score, the best first. Equal scores keep their order.

        `prompt` is the instruction of a model that takes one, and otherwise goes before the query.
        `normalize` gives scores from 0 to 1, and False gives logits; None leaves that to the model's files.
        """
        listed = _listed(texts)
        with _offering_to_cut():
            job = self._core.reranking_job(query, listed, prompt, normalize, truncate)
        ranked = [Ranked(index, score, listed[index]) for index, score in enumerate(job.run().tolist())]
        return sorted(ranked, key=lambda each: -each.score)


def _listed(texts: object) -> list[Any]:
    """A set has no order for the results to follow, and a mapping would give its keys."""
    if not isinstance(texts, Iterable) or isinstance(texts, str | bytes | Mapping | Set):
        raise PromptError(f"texts must be a list of texts, not {type(texts).__name__}")
    return list(texts)


@contextmanager
def _offering_to_cut() -> Iterator[None]:
    try:
        yield
    except TooLongError as error:
        raise PromptError(f"{error}; split it, or pass truncate=True to cut it") from None
