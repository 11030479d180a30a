"""The fields that say how tokens are picked, under the names and with the sentinels that clients use."""

import hashlib
import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, FailFast, Field, StringConstraints, model_validator

from tokenleap.chat.requests import AnswerOptions
from tokenleap.engine.sampling import MAX_BREAKER_LENGTH, MAX_BREAKERS
from tokenleap.prefix_cache.keys import Retention, Sender
from tokenleap.server.protocol import GenerationBody, Json, Served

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
    "repeat_last_n": ("repeat_last_n", "penalty_last_n"),
    "typical_p": ("typical_p", "typ_p", "typical"),
    "top_n_sigma": ("top_n_sigma", "nsigma"),
    "grammar": ("grammar", "guided_grammar", "ebnf", "grammar_string"),
    "regex": ("regex", "guided_regex"),
    "reasoning_budget": (
        *("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"),
        *("thinking_token_budget", "thinking_budget"),
    ),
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


def _breakers(given: Any) -> Any:
    """text-generation-webui's clients send the list as JSON in a string, with its brackets or without."""
    if isinstance(given, str):
        try:
            given = json.loads(given if given.lstrip().startswith("[") else f"[{given}]")
        except (ValueError, RecursionError):
            raise ValueError("must be a list of strings") from None
    return [each for each in given if each != ""] if isinstance(given, list) else given


_Stop = Annotated[str, StringConstraints(max_length=256)]
_Breaker = Annotated[str, StringConstraints(max_length=MAX_BREAKER_LENGTH)]
_Breakers = Annotated[list[_Breaker], Field(max_length=MAX_BREAKERS), BeforeValidator(_breakers, str | list[str])]


class SampledBody(GenerationBody):
    """Of several names for one field, the first that is given counts. Defaults are the server's or the model's."""

    harmless: ClassVar[tuple[str, ...]] = (
        *("model", "service_tier", "cache_control"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "client_metadata"),
    )
    neutral: ClassVar[Json] = {"best_of": 1, "modalities": ["text"], "verbosity": "medium", "echo": False, "suffix": ""}
    refused: ClassVar[tuple[str, ...]] = (
        *("guided_choice", "guided_json", "structured_outputs", "format"),
        *("json_schema", "allowed_token_ids", "modalities", "audio", "images", "image_data", "best_of", "echo"),
        *("suffix", "functions", "function_call", "web_search_options", "lora", "lora_path", "adapters"),
        *("structural_tag", "bad_words", "response_format", "prompt_embeds", "documents", "chat_template"),
    )

    max_tokens: int | None = Field(default=None, ge=-2, description="A negative number is no limit.")
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31, description="0 and -1 keep all tokens.")
    top_p: float | None = Field(default=None, ge=0, le=1, description="0 keeps only the likeliest token.")
    min_p: float | None = Field(default=None, ge=0, le=1)
    repeat_penalty: float | None = Field(default=None, ge=0, le=100, description="0 and 1 are off.")
    presence_penalty: float | None = Field(default=None, ge=-100, le=100)
    frequency_penalty: float | None = Field(default=None, ge=-100, le=100)
    repeat_last_n: int | None = Field(default=None, ge=-1, lt=2**31, description="0 is off, and -1 the whole text.")
    top_n_sigma: float | None = Field(default=None, ge=-1, le=100, description="0 and less are off.")
    typical_p: float | None = Field(default=None, ge=0, le=1)
    xtc_probability: float | None = Field(default=None, ge=0, le=1)
    xtc_threshold: float | None = Field(default=None, ge=0, le=1, description="More than 0.5 is off.")
    dry_multiplier: float | None = Field(default=None, ge=0, le=100)
    dry_base: float | None = Field(default=None, ge=0, le=100, description="Less than 1 is the default.")
    dry_allowed_length: int | None = Field(default=None, ge=0, lt=2**31)
    dry_penalty_last_n: int | None = Field(
        default=None, ge=-1, lt=2**31, description="0 is off, and -1 the whole text."
    )
    dry_sequence_breakers: _Breakers | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="-1 is a random one.")
    stop: Annotated[list[_Stop], Field(max_length=128), BeforeValidator(_stops, str | list[str])] = []
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], FailFast(), BeforeValidator(_bias)] = {}
    grammar: str = Field(default="", description="GBNF or Lark.")
    regex: str = ""
    reasoning_budget: int | None = Field(default=None, ge=-1, description="In tokens. -1 is no limit.")
    draft: Literal["auto", "none"] = "auto"
    cache_salt: Any = Field(default=None, description="Requests with different salts share no cached text.")
    user: Any = Field(default=None, description="Requests of different users share only the system message and tools.")
    safety_identifier: Any = Field(default=None, description="It counts as `user` does.")
    metadata: Any = Field(default=None, description="Its `user_id` counts as `user` does.")
    store: bool | None = Field(default=None, description="False keeps the conversation off the disk.")

    @model_validator(mode="before")
    @classmethod
    def _with_own_names(cls, given: Any) -> Any:
        if isinstance(given, dict):
            given = dict(given)
            for name, synonyms in _SYNONYMS.items():
                values = [given.pop(synonym, None) for synonym in synonyms]
                if values := [value for value in values if value not in (None, [], "")]:
                    given[name] = values[0]
        return given

    def sender(self, served: Served) -> Sender:
        scope = hashlib.sha256(json.dumps([served.owner, self.cache_salt or None]).encode()).digest()
        if served.single_user:
            return Sender(scope, retention=self.retention(served) if self.store else Retention.WHOLE)
        user_id = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        users = {json.dumps(user) for user in (self.user, self.safety_identifier, user_id) if user not in (None, "")}
        user = hashlib.sha256(json.dumps(sorted(users)).encode()).hexdigest()
        return Sender(scope, user, to_the_token=False, retention=self.retention(served))

    def retention(self, served: Served) -> Retention:
        return Retention.OPENING if self.store is False else Retention.WHOLE

    def options(self, served: Served, *, reasoning_budget: int | None = None, **others: Any) -> AnswerOptions:
        """A protocol that has a field of its own for the reasoning's budget passes that."""
        budget = self.reasoning_budget if reasoning_budget is None else reasoning_budget
        sampling = {
            "temperature": self.temperature,
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": self.top_p if self.top_p is None else max(self.top_p, 1e-9),
            "min_p": self.min_p,
            "repeat_penalty": 1.0 if self.repeat_penalty == 0 else self.repeat_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repeat_last_n": self.repeat_last_n,
            "top_n_sigma": self.top_n_sigma,
            "typical_p": self.typical_p,
            "xtc_probability": self.xtc_probability,
            "xtc_threshold": self.xtc_threshold,
            "dry_multiplier": self.dry_multiplier,
            "dry_base": self.dry_base if (self.dry_base or 0) >= 1 else None,
            "dry_allowed_length": self.dry_allowed_length,
            "dry_penalty_last_n": self.dry_penalty_last_n,
            "dry_sequence_breakers": self.dry_sequence_breakers,
            "seed": None if self.seed == -1 else self.seed,
        }
        return AnswerOptions(
            self.max_tokens if self.max_tokens is None or self.max_tokens >= 0 else served.model.context,
            {name: value for name, value in sampling.items() if value is not None},
            self.stop,
            bias=self.logit_bias,
            drafting=self.draft == "auto",
            sender=self.sender(served),
            grammar=self.grammar if self.grammar.strip() else None,
            regex=self.regex or None,
            reasoning_budget=None if budget == -1 else budget,
            **others,
        )
