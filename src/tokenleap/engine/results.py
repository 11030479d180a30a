"""What a generation reports."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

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
    steps: int = 0  # target passes after prefill
    prefill_seconds: float = 0.0  # up to and including the first token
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


@dataclass(frozen=True)
class Step:
    """What one round added. `text` can lag `tokens` by part of a character, or by what may start a stop string."""

    tokens: list[int]
    spans: list[Span]  # `text`, cut where the drafter changes or a token ends
    done: bool

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)
