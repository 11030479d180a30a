"""The body and the answer of /infill."""

from collections.abc import Sequence

from pydantic import Field

from tokenleap.chat.answer import Answer, Event
from tokenleap.chat.requests import Infill, TextRequest
from tokenleap.engine.results import Update
from tokenleap.server.errors import ApiError, openai_error
from tokenleap.server.protocol import Item, Json, Listed, Served, ServerEvent, Writer
from tokenleap.server.sampling_fields import SampledBody


class OtherFile(Item):
    filename: str = ""
    text: str


class InfillBody(SampledBody):
    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str = Field(default="", description="The end of the prefix, such as the start of the current line.")
    input_extra: Listed[OtherFile] = Field(default=[], max_length=1024)

    def request(self, served: Served) -> TextRequest:
        files = [(file.filename, file.text) for file in self.input_extra]
        return TextRequest([Infill(self.input_prefix + self.prompt, self.input_suffix, files)], self.options(served))

    def writer(self, answers: Sequence[Answer], served: Served) -> Writer:
        return _InfillWriter(answers, served)


class _InfillWriter(Writer):
    def add(self, update: Update, events: Sequence[Event]) -> list[ServerEvent]:
        text = "".join(event.text for event in events)
        return [ServerEvent({"index": 0, "content": text, "stop": False})] if text else []

    def closing(self) -> list[ServerEvent]:
        return [ServerEvent(self.whole() | {"content": ""})]

    def failure(self, error: ApiError) -> list[ServerEvent]:
        return [ServerEvent(openai_error(error))]

    def whole(self) -> Json:
        (answer,) = self.answers
        stats, word = answer.stats, answer.stop_string
        timings: Json = {"cache_n": stats.cached_tokens}
        for name, tokens, seconds in (
            ("prompt", stats.prompt_tokens - stats.cached_tokens, stats.prefill_seconds),
            ("predicted", answer.generated, stats.decode_seconds),
        ):
            speed = tokens / seconds if seconds else 0.0
            timings |= {f"{name}_n": tokens, f"{name}_ms": 1e3 * seconds, f"{name}_per_second": speed}
        return {
            "index": 0,
            "content": answer.text("content"),
            "model": self.served.name,
            "stop": True,
            "stop_type": "limit" if answer.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word or "",
            "truncated": False,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_predicted": answer.generated,
            "tokens_cached": stats.prompt_tokens + answer.generated,
            "timings": timings,
        }
