"""Turns what a caller asks for into requests for the loop. It touches no cache, so any thread may use it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from tokenleap.checkpoints.reasoning import Reasoning, reasoning_after, reasoning_left_open
from tokenleap.checks import check_int, shown
from tokenleap.engine.grammar import Grammar, grammar_vocabulary
from tokenleap.engine.prompts import Prompt, TextModel, checked_stops, encode_prompt, resume_points
from tokenleap.engine.request import Request
from tokenleap.engine.sampling import Sampling
from tokenleap.errors import OptionError
from tokenleap.models.loading import Model

_CHARACTERS_A_TOKEN = 8  # generous; it keeps a huge prediction from being tokenised


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    resume_points: dict[int, bool]
    reasoning: Reasoning | None


class InputProcessor:
    def __init__(self, target: Model | TextModel, context: int, needs_snapshots: bool) -> None:
        self.target = TextModel.of(target) if isinstance(target, Model) else target
        self.context = context
        self.sampling = self.target.sampling
        self.needs_snapshots = needs_snapshots

    def encode(self, prompt: Prompt, think: bool | None = None, /, **variables: Any) -> EncodedPrompt:
        """`variables` go to the chat template."""
        if not isinstance(think, bool | None):
            raise OptionError(f"think must be True, False or None, not {shown(think)}")
        if think is not None:
            variables["enable_thinking"] = think
        target = self.target
        tokens = encode_prompt(target, prompt, self.context, **variables)
        points = resume_points(target, prompt, tokens, **variables) if self.needs_snapshots else {}
        reasoning = None
        if target.template and isinstance(prompt[0], Mapping):
            reasoning = reasoning_after(target.template.source, target.tokenizer.decode(tokens[-24:]))
            if variables.get("continue_final_message"):
                reasoning = reasoning_left_open(target.template.source, prompt[-1]["content"])  # type: ignore[index]
        return EncodedPrompt(tokens, points, reasoning)

    def grammar(self, source: str) -> Grammar:
        """Compiles it, for any number of requests."""
        return Grammar(self._vocabulary, source)

    def request(
        self,
        prompt: EncodedPrompt,
        max_tokens: int | None,
        sampling: Sampling | None,
        stop: str | Sequence[str] | None,
        *,
        grammar: Grammar | None = None,
        prediction: str | None = None,
        answer: int = 0,
        bias: Mapping[int, float] | None = None,
    ) -> Request:
        if not isinstance(sampling, Sampling | None):
            raise OptionError(f"sampling must be a Sampling, not {shown(sampling)}")
        if not isinstance(prediction, str | None):
            raise OptionError(f"prediction must be a string, not {shown(prediction)}")
        limit = self.context if max_tokens is None else check_int("max_tokens", max_tokens, 1)
        tokenizer = self.target.tokenizer
        request = Request(
            tokenizer,
            prompt.tokens,
            min(limit, self.context - len(prompt.tokens)),
            sampling or self.sampling,
            checked_stops(stop),
            answer=answer,
            bias=bias,
            grammar=grammar and grammar.fork(),
            reasoning=prompt.reasoning,
            prediction=tokenizer.encode_literal(prediction[: _CHARACTERS_A_TOKEN * self.context]) if prediction else (),
        )
        request.resume_points = prompt.resume_points
        return request

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return grammar_vocabulary(self.target.tokenizer, self.target.vocab_size)
