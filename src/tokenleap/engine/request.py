"""One request's text and rules, and the caches that it occupies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from tokenleap.backends.interface import Floats, SamplingRule
from tokenleap.checkpoints.reasoning import Reasoning
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.drafters.forced import ForcedDrafter
from tokenleap.drafters.prediction import PredictionDrafter
from tokenleap.drafters.protocol import Drafter
from tokenleap.engine.grammar import Grammar
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.results import FinishReason, Stats, Step
from tokenleap.engine.sampling import Sampler, Sampling
from tokenleap.engine.scheduling.status import DrafterStatus
from tokenleap.engine.sequences import SequenceState
from tokenleap.engine.text_stream import Span, TextStream


class Request:
    """`token_ids` is the prompt and the output so far. While decoding, all but the last are in the sequence's cache."""

    sequence: SequenceState  # only while it runs

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        max_tokens: int,
        sampling: Sampling,
        stops: Sequence[str],
        *,
        answer: int = 0,
        bias: Mapping[int, float] | None = None,
        grammar: Grammar | None = None,
        prediction: Sequence[int] = (),
        reasoning: Reasoning | None = None,
    ) -> None:
        self.token_ids = list(prompt)
        self.sampler = Sampler(sampling, len(prompt), answer, bias)
        self.grammar, self.stops, self.prediction, self.reasoning = grammar, stops, prediction, reasoning
        self.stats = Stats(len(prompt), self.sampler.seed)
        self.end_tokens = tokenizer.end_tokens
        self.max_tokens = max_tokens
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None  # the one that ended it
        self.error: Exception | None = None
        self.decoding = False  # whether its sequence has read all of the text; one that was preempted reads it again
        self.resume_points: dict[int, bool] = {}  # lengths at which to take a snapshot, and whether it should last
        self.awaited = 0  # the shortest start of its prompt that a waiting request will share
        self.num_top_logprobs: int | None = None  # unless None, each token is scored along with this many others
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] | None = None  # unless None, its tokens are scored from the second on
        self.drafting = True
        self.statuses: dict[str, DrafterStatus] = {}  # by drafter; the scheduler keeps them
        self.drafters: list[Drafter] = []  # its own, which take no passes and keep nothing in the sequence
        if prediction:
            self.drafters.append(PredictionDrafter(prediction, len(prompt)))
        if grammar:
            self.drafters.append(ForcedDrafter(grammar.forced_after))
        self._tokenizer = tokenizer
        self._stream = TextStream(stops, reasoning)
        self._new_tokens: list[int] = []
        self._new_spans: list[Span] = []

    @property
    def remaining(self) -> int:
        return self.max_tokens - self.stats.generated

    @property
    def over(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def num_unscored(self) -> int:
        """Of the prompt's tokens, those that still need their log-probability."""
        return 0 if self.prompt_logprobs is None else self.stats.prompt_tokens - 1 - len(self.prompt_logprobs)

    @property
    def resumable(self) -> list[int]:
        """The start of its text that a cache may supply. The target must run the rest, for their logits."""
        return self.token_ids[: self.stats.prompt_tokens - 1 - self.num_unscored if self.num_unscored else -1]

    @property
    def has_news(self) -> bool:
        """Whether `take_step` would tell of any token, or of the end."""
        return bool(self._new_tokens) or self.finish_reason is not None

    def sampling_rule(self) -> SamplingRule:
        """How the target picks the next token."""
        rule = self.sampler.sampling_rule(self.token_ids, [])
        return _masked(rule, self.grammar.mask) if self.grammar else rule

    def sampling_rule_after(self, drafted: list[int]) -> SamplingRule:
        """The same for a drafter, further on."""
        rule = self.sampler.sampling_rule(self.token_ids, drafted)
        return _masked(rule, partial(self.grammar.mask_after, drafted)) if self.grammar else rule

    @contextmanager
    def containing_failure(self) -> Iterator[None]:
        """An error in the block ends this request, and no other."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def emit(self, token: int, drafter: str | None) -> None:
        """Takes the target's next token, which may end the request."""
        if token in self.end_tokens:
            self._new_spans += self._stream.push(b"", last=True)
            self.finish_reason = "stop"
            return
        if self.grammar:
            self.grammar.advance(token)
        complete = self.grammar is not None and self.grammar.complete
        self.token_ids.append(token)
        self._new_tokens.append(token)
        self.stats.generated += 1
        if drafter:
            self.stats.by_drafter[drafter].accepted += 1
        self._new_spans += self._stream.push(self._tokenizer.piece(token), drafter, last=complete or not self.remaining)
        self.stop_string = self._stream.stopped_at
        if self.stop_string or complete:
            self.finish_reason = "stop"
        elif not self.remaining:
            self.finish_reason = "length"

    def take_logprobs(self) -> list[TokenLogprobs]:
        taken, self.logprobs = self.logprobs, []
        return taken

    def take_step(self) -> Step:
        """All that has been emitted since the last call."""
        step = Step(self._new_tokens, self._new_spans, self.finish_reason is not None)
        self._new_tokens, self._new_spans = [], []
        return step


def _masked(rule: SamplingRule, mask: Callable[[Floats], None]) -> SamplingRule:
    def adjust(logits: Floats) -> None:
        if rule.adjust:
            rule.adjust(logits)
        mask(logits)

    return rule._replace(adjust=adjust)
