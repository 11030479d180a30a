"""What the front end and a replica send each other. The front end's copy of a request is the one that counts."""

from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.engine.batch_thread import Update
from tokenleap.engine.grammar import Grammar
from tokenleap.engine.input_processor import InputProcessor
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.request import Request
from tokenleap.engine.results import DrafterStats, Stats
from tokenleap.engine.sampling import Sampling


class RequestState(NamedTuple):
    """All that decides the rest of an answer. The noise depends only on the seed and the position."""

    prompt: list[int]
    output: list[int]
    max_tokens: int
    sampling: Sampling  # with its seed
    answer: int
    bias: dict[int, float]
    stops: list[str]
    reasoning: Reasoning | None
    grammar: str | None
    end_tokens: frozenset[int]
    prediction: list[int]
    drafting: bool
    resume_points: dict[int, bool]
    num_top_logprobs: int | None
    prompt_logprobs: list[TokenLogprobs] | None

    @classmethod
    def of(cls, request: Request) -> "RequestState":
        sampler, start = request.sampler, request.stats.prompt_tokens
        return cls(
            request.token_ids[:start],
            request.token_ids[start:],
            request.max_tokens,
            replace(sampler.sampling, seed=sampler.seed),
            sampler.answer,
            dict(sampler.bias or {}),
            list(request.stops),
            request.reasoning,
            request.grammar.source if request.grammar else None,
            request.end_tokens,
            list(request.prediction),
            request.drafting,
            request.resume_points,
            request.num_top_logprobs,
            request.prompt_logprobs,
        )


def restored(processor: InputProcessor, states: list[RequestState]) -> list[Request]:
    """Requests that go on where the states' ended, as if they had been preempted.

    Each emits its earlier output again, and that text is dropped. That puts its grammar where it was, and leaves it
    holding back the same bytes: part of a character, or what may start a stop string.
    """
    grammars: dict[str, Grammar] = {}
    requests = []
    for state in states:
        if state.grammar and state.grammar not in grammars:
            grammars[state.grammar] = processor.grammar(state.grammar)
        request = Request(
            processor.target.tokenizer,
            state.prompt,
            state.max_tokens,
            state.sampling,
            state.stops,
            answer=state.answer,
            bias=state.bias,
            grammar=grammars[state.grammar].fork() if state.grammar else None,
            prediction=state.prediction,
            reasoning=state.reasoning,
        )
        request.end_tokens, request.drafting = state.end_tokens, state.drafting
        request.resume_points, request.num_top_logprobs = state.resume_points, state.num_top_logprobs
        request.prompt_logprobs = None if state.prompt_logprobs is None else list(state.prompt_logprobs)
        for token in state.output:
            request.emit(token, None)
        request.take_step()
        requests.append(request)
    return requests


class Progress(NamedTuple):
    """An update, with the other things that a protocol's writer reads from its request."""

    update: Update
    stats: Stats  # of this replica's share of the work
    stop_string: str | None
    prompt_logprobs: list[TokenLogprobs] | None  # in the first one only

    def apply(self, request: Request, earlier: Stats | None) -> None:
        """Brings the front end's copy up to date. `earlier` is what other replicas did for it."""
        update, generated = self.update, request.stats.generated
        request.token_ids += update.step.tokens
        request.finish_reason, request.error, request.stop_string = update.finish_reason, update.error, self.stop_string
        if self.prompt_logprobs is not None:
            request.prompt_logprobs = self.prompt_logprobs
        request.stats = _total(earlier, self.stats) if earlier else self.stats
        request.stats.generated = generated + len(update.step.tokens)  # the replica may be further on already


def _total(earlier: Stats, later: Stats) -> Stats:
    """Reading the text again counts as decoding, since the answer had begun."""
    total = deepcopy(earlier)
    total.steps += later.steps
    total.decode_seconds += later.prefill_seconds + later.decode_seconds
    for name, added in later.by_drafter.items():
        own = total.by_drafter.setdefault(name, DrafterStats())
        own.drafted += added.drafted
        own.accepted += added.accepted
        own.seconds += added.seconds
    return total
