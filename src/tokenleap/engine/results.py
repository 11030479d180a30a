"""What a generation reports."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.text_stream import Span

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass
class DrafterStats:
    """A proposal that several drafters made counts for the one that was surest of it."""

    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0


@dataclass
class Stats:
    prompt_tokens: int
    seed: int
    cached_tokens: int = 0
    generated: int = 0
    steps: int = 0  # A step is a pass of the target after prefill.
    prefill_seconds: float = 0.0  # Prefill ends with the first token.
    decode_seconds: float = 0.0
    by_drafter: dict[str, DrafterStats] = field(default_factory=dict)

    @property
    def drafted(self) -> int:
        """Proposals that the target checked."""
        return sum(stats.drafted for stats in self.by_drafter.values())

    @property
    def accepted(self) -> int:
        """Proposals that were emitted."""
        return sum(stats.accepted for stats in self.by_drafter.values())

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {name: getattr(self, name) for name in ("drafted", "accepted", "acceptance_rate")}


class Update(NamedTuple):
    """What one pass did for one choice of a job."""

    choice: int
    tokens: list[int]
    spans: list[Span]  # They are the text, cut where the drafter changes or a token ends.
    logprobs: list[TokenLogprobs]
    stats: Stats  # The core goes on adding to it.
    num_read: int  # The target has read this many tokens of the prompt.
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    error: Exception | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # They come with the first token, and start at the second.
    span_counts: Sequence[int] = ()  # The answer had this many tokens when each span became certain.

    @property
    def text(self) -> str:
        """It can lag `tokens` by part of a character, or by what may start a stop string."""
        return "".join(span.text for span in self.spans)

    @property
    def over(self) -> bool:
        return self.finish_reason is not None or self.error is not None
