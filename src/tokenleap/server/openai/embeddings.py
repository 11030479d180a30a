"""The bodies and replies of /v1/embeddings, as OpenAI defines it, and of /v1/rerank, as Jina does."""

import base64
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt, model_validator

from tokenleap.backends.interface import Floats
from tokenleap.engine.embedding import EmbeddingCore, EmbeddingJob
from tokenleap.models.encoders.kinds import Kind
from tokenleap.server.embedding_body import MAX_TEXTS, EncoderBody, check_size, listed
from tokenleap.server.errors import ApiError
from tokenleap.server.openai.completion_bodies import as_prompts
from tokenleap.server.protocol import Json, Listed, Timing

_Input = str | list[StrictInt]
# Voyage, Cohere and NVIDIA each have their own words for the two sides of a search.
_SIDES = {"search_query": "query", "search_document": "document", "passage": "document"}


class EmbeddingsBody(EncoderBody):
    harmless: ClassVar[tuple[str, ...]] = ("user",)
    input: Annotated[list[_Input], Field(max_length=MAX_TEXTS), BeforeValidator(as_prompts, _Input | list[_Input])]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)
    truncate: bool = Field(default=False, description="Cuts a text that is too long, which is otherwise an error.")
    input_type: str | None = Field(
        default=None,
        validation_alias=AliasChoices("input_type", "prompt_name"),
        description="query, document, or the name of another of the model's prompts.",
    )

    def job(self, core: EmbeddingCore) -> EmbeddingJob:
        check_size(self.input, min(self.dimensions or core.encoder.dimensions, core.encoder.dimensions))
        prompt_name = self.input_type and _SIDES.get(self.input_type, self.input_type)
        return core.embedding_job(self.input, prompt_name, None, self.dimensions, True, self.truncate)

    def reply(self, job: EmbeddingJob, name: str, timing: Timing) -> Json:
        write = listed if self.encoding_format == "float" else _in_base64
        data = [{"object": "embedding", "index": i, "embedding": write(each)} for i, each in enumerate(job.result)]
        return {"object": "list", "model": name, "data": data, "usage": _usage(job)}


def _in_base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _text_of(given: Any) -> Any:
    if isinstance(given, dict) and (given.get("image") or "text" not in given):
        raise ValueError("must be a string, or an object with text; only text is supported")
    return given["text"] if isinstance(given, dict) else given


_Text = Annotated[str, BeforeValidator(_text_of, str | Json)]


class RerankBody(EncoderBody):
    needs: ClassVar[Kind] = "reranking"
    harmless: ClassVar[tuple[str, ...]] = ("user",)
    neutral: ClassVar[Json] = {"raw_scores": False}
    refused: ClassVar[tuple[str, ...]] = ("rank_fields", "raw_scores")
    query: _Text
    documents: Listed[_Text] = Field(default=[], max_length=MAX_TEXTS)
    texts: Listed[str] = Field(
        default=[], max_length=MAX_TEXTS, description="In place of `documents`, for a reply in TEI's shape."
    )
    top_n: int | None = Field(default=None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = True
    return_text: bool = False
    truncate: bool = Field(default=False, description="Cuts a pair that is too long, which is otherwise an error.")
    instruction: str | None = Field(default=None, description="It replaces the model's own prompt.")

    @model_validator(mode="after")
    def _has_one_list(self) -> Self:
        if len({"documents", "texts"} & self.model_fields_set) != 1:
            raise ValueError("must have either documents or texts")
        return self

    def job(self, core: EmbeddingCore) -> EmbeddingJob:
        texts = self.documents or self.texts
        if (len(self.query) + len(self.instruction or "")) * len(texts) > self.max_bytes:
            limit = f"the limit of {self.max_bytes:,} characters"
            raise ApiError(f"the query, read once for each document, passes {limit}; send fewer documents", "query")
        return core.reranking_job(self.query, texts, self.instruction, True, self.truncate)

    def reply(self, job: EmbeddingJob, name: str, timing: Timing) -> Json | list[Json]:
        best = sorted(enumerate(job.result.tolist()), key=lambda pair: -pair[1])[: self.top_n]
        if "texts" in self.model_fields_set:
            return [
                {"index": i, "score": score} | ({"text": self.texts[i]} if self.return_text else {})
                for i, score in best
            ]
        results: list[Json] = [{"index": index, "relevance_score": score} for index, score in best]
        if self.return_documents:
            results = [each | {"document": {"text": self.documents[each["index"]]}} for each in results]
        return {"object": "list", "model": name, "results": results, "usage": _usage(job)}


def _usage(job: EmbeddingJob) -> Json:
    return {"prompt_tokens": job.num_tokens, "total_tokens": job.num_tokens}
