"""The fields that say how tokens are picked, under the names and with the sentinels that clients use."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from tokenleap.chat.requests import AnswerOptions
from tokenleap.server.protocol import GenerationBody, Json

MAX_CHOICES = 128
_SYNONYMS = {
    "max_tokens": (
        "max_completion_tokens",
        "max_output_tokens",
        "max_tokens",
        "n_predict",
        "max_new_tokens",
        "num_predict",
    ),
    "stop": ("stop", "stop_sequences", "stopping_strings"),
    "repeat_penalty": ("repeat_penalty", "repetition_penalty", "rep_pen"),
}


def _stops(given: Any) -> Any:
    return (
        [stop for stop in ([given] if isinstance(given, str) else given) if stop != ""]
        if isinstance(given, str | list)
        else given
    )


def _bias(given: Any) -> Any:
    """llama.cpp's clients send pairs, where false bans a token."""
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        return {str(token): -100 if bias is False else bias for token, bias in given}
    return given


_Stop = Annotated[str, StringConstraints(max_length=256)]


class SampledBody(GenerationBody):
    """Of several names for one field, the first that is given counts. Defaults are the server's or the model's."""

    harmless: ClassVar[tuple[str, ...]] = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "cache_control"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "client_metadata"),
    )
    neutral: ClassVar[Json] = {"best_of": 1, "modalities": ["text"], "verbosity": "medium", "echo": False, "suffix": ""}
    refused: ClassVar[tuple[str, ...]] = (
        *("grammar", "guided_grammar", "guided_regex", "guided_choice", "guided_json", "structured_outputs", "format"),
        *("json_schema", "allowed_token_ids", "modalities", "audio", "images", "image_data", "best_of", "echo"),
        *("suffix", "functions", "function_call", "web_search_options"),
    )

    max_tokens: int | None = Field(default=None, ge=-2, description="A negative number is no limit.")
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31, description="0 and -1 keep all tokens.")
    top_p: float | None = Field(default=None, ge=0, le=1, description="0 keeps only the likeliest token.")
    min_p: float | None = Field(default=None, ge=0, le=1)
    repeat_penalty: float | None = Field(default=None, ge=0, le=100, description="0 and 1 are off.")
    presence_penalty: float | None = Field(default=None, ge=-100, le=100)
    frequency_penalty: float | None = Field(default=None, ge=-100, le=100)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="-1 is a random one.")
    stop: Annotated[list[_Stop], Field(max_length=128), BeforeValidator(_stops, str | list[str])] = []
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_bias)] = {}
    draft: Literal["auto", "none"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _with_own_names(cls, given: Any) -> Any:
        if isinstance(given, dict):
            given = dict(given)
            for name, synonyms in _SYNONYMS.items():
                values = [given.pop(synonym, None) for synonym in synonyms]
                if values := [value for value in values if value not in (None, [])]:
                    given[name] = values[0]
        return given

    def options(self, **others: Any) -> AnswerOptions:
        sampling = {
            "temperature": self.temperature,
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": self.top_p if self.top_p is None else max(self.top_p, 1e-9),
            "min_p": self.min_p,
            "repeat_penalty": 1.0 if self.repeat_penalty == 0 else self.repeat_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "seed": None if self.seed == -1 else self.seed,
        }
        return AnswerOptions(
            None if self.max_tokens is None or self.max_tokens < 0 else self.max_tokens,
            {name: value for name, value in sampling.items() if value is not None},
            self.stop,
            bias=self.logit_bias,
            drafting=self.draft == "auto",
            **others,
        )
