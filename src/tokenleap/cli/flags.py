"""Groups of flags that several commands take. Each is a dataclass, which `with_groups` spreads into a signature."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from tokenleap import Engine, Sampling

ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A hub repo, repo:QUANT, a folder or a .gguf file.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True)
class EngineFlags:
    draft: Annotated[
        list[str] | None, Option(help="auto (default), none, lookup, mtp, or a path or repo. Repeat to merge several.")
    ] = None
    quant: Annotated[str, Option(help="For unquantised weights: q8_0, q4_0 or none.")] = "q8_0"
    draft_quant: Annotated[str | None, Option(help="The same for drafts. A named draft follows --quant.")] = None
    kv_quant: Annotated[str, Option(help="q8_0 about halves the memory of the target's cache. CPU only.")] = "none"
    context: Annotated[int | None, Option(help="Context length. Default: the model's, up to 32768.")] = None
    batch: Annotated[int | None, Option(help="Tokens in a prefill chunk.")] = None
    threads: Annotated[int | None, Option(help="Default: the physical cores that this process may use.")] = None
    device: Annotated[str, Option(help="cpu, cuda[:N], mps or torch-cpu.")] = "cpu"
    schedule: Annotated[str, Option(help="auto verifies what pays; chain and tree verify all that is offered.")] = (
        "auto"
    )
    max_draft: Annotated[int, Option(help="The most proposals in a pass.")] = 31
    min_confidence: Annotated[float, Option(help="Cut a draft where its confidence head falls below this.")] = 0.0
    tree_width: Annotated[int, Option(help="The most proposals that a drafter offers after one token.")] = 3
    tree_temperature: Annotated[float, Option(help="Lower makes a block draft's tree deeper and narrower.")] = 1.0
    draft_device: Annotated[str | None, Option(help="Run a block draft in its own process, on this device.")] = None

    def options(self) -> dict[str, Any]:
        """As `Engine.load` takes them."""
        return asdict(self) | {"draft": self.draft or "auto"}

    def load(self, model: str) -> "Engine":
        from tokenleap import Engine

        return Engine.load(model, **self.options())


@dataclass(frozen=True)
class SamplingFlags:
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    top_k: Annotated[int | None, Option(help="0 keeps every token.")] = None
    top_p: Annotated[float | None, Option(help="Keep the likeliest tokens that add up to this.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the likeliest.")] = None
    repeat_penalty: Annotated[float | None, Option(help="For the last 64 tokens; 1 is none.")] = None
    presence_penalty: Annotated[float | None, Option(help="For tokens that are in the answer.")] = None
    frequency_penalty: Annotated[float | None, Option(help="For each time that a token is in the answer.")] = None
    seed: Annotated[int | None, Option(help="The same seed gives the same text, with any draft.")] = None

    def __post_init__(self) -> None:
        from tokenleap import Sampling

        self.over(Sampling())  # a bad value is refused before a model is loaded

    def over(self, defaults: "Sampling") -> "Sampling":
        return replace(defaults, **{name: value for name, value in asdict(self).items() if value is not None})


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass parameter as flags, and hands the command the dataclass."""
    parameters = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]

    @functools.wraps(command)
    def spread(**flags: Any) -> None:
        grouped = {name: group(**{key: flags.pop(key) for key in members[name]}) for name, group in groups.items()}  # type: ignore[operator]
        command(**flags, **grouped)

    flat = [p for name, p in parameters.items() if name not in groups] + [
        p for m in members.values() for p in m.values()
    ]
    spread.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    spread.__annotations__ = {p.name: p.annotation for p in flat}
    return spread
