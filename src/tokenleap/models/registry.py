"""The target architectures. A new one is a file in this folder and a line in `FAMILIES`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tokenleap.backends.cache import CacheSpec
from tokenleap.backends.interface import Context, Matrix, Ops, Tensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.settings import Settings
from tokenleap.errors import CheckpointError
from tokenleap.models import llama
from tokenleap.models.layers import Norm, Sizes
from tokenleap.models.parameters import Parameters


class Network(Protocol):
    sizes: Sizes
    vocab_size: int
    max_context: int
    embedding: Matrix
    norm: Norm
    head: Matrix

    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    def forward(self, ops: Ops, context: Context, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        """The residual stream as it enters the first layer and as it leaves each."""

    def logits(self, ops: Ops, normed: Tensor) -> Tensor: ...


class Family(NamedTuple):
    model_types: tuple[str, ...]
    gguf_architectures: tuple[str, ...]
    build: Callable[[Settings, Parameters], Network]
    from_gguf: Callable[[Checkpoint], Checkpoint]


FAMILIES = [
    Family(("llama",), ("llama",), llama.Llama, llama.from_gguf),
]


def family_of(settings: Settings) -> Family:
    """`settings` is a config.json or a GGUF file's metadata."""
    is_gguf = "general.architecture" in settings
    known = {name: f for f in FAMILIES for name in (f.gguf_architectures if is_gguf else f.model_types)}
    name = settings.text("general.architecture" if is_gguf else "model_type")
    if name not in known:
        raise CheckpointError(
            f"{settings.origin}: the architecture {name!r:.80} is not supported; these are: {', '.join(known)}"
        )
    if "quantization_config" in settings:
        settings.refuse("quantization_config", "use the unquantised model, or a GGUF file")
    return known[name]
