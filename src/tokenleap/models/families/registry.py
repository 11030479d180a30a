"""The target architectures. A new one is a file in this folder and a line in `FAMILIES`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.errors import CheckpointError
from tokenleap.models.decoder import Decoder, LayerBuilder, Network
from tokenleap.models.families import gemma4, glm4, llama, qwen3_5, smollm3
from tokenleap.models.parameters import Parameters


class Family(NamedTuple):
    model_types: str  # separated by spaces
    gguf_architectures: str  # likewise
    standardise: Callable[[Checkpoint], Checkpoint]  # converts to the standard layout: see `layouts`
    build: Callable[[Config, Parameters], Network]
    mtp_layer: LayerBuilder | None = None  # builds an MTP head's layer, if the family can have one
    extra_keys: tuple[str, ...] = ()  # config keys that it reads and other families refuse


FAMILIES = [
    Family(
        "llama mistral qwen2 qwen3 qwen3_moe",
        "llama qwen2 qwen3 qwen3moe",
        llama.standardise,
        partial(Decoder, llama.build_layer),
        llama.build_layer,
    ),
    Family(
        "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
        "qwen35 qwen35moe",
        qwen3_5.standardise,
        partial(Decoder, qwen3_5.build_layer),
        qwen3_5.build_layer,
    ),
    Family("glm4_moe", "glm4moe", glm4.standardise, partial(Decoder, glm4.build_layer), glm4.build_layer),
    Family("gemma4 gemma4_text gemma4_unified gemma4_unified_text", "gemma4", gemma4.standardise, gemma4.Gemma4),
    Family(
        "smollm3",
        "smollm3",
        smollm3.standardise,
        partial(Decoder, smollm3.build_layer),
        smollm3.build_layer,
        extra_keys=(smollm3.ROPE_PATTERN,),
    ),
]


def architecture_of(config: Config) -> str:
    """The `model_type` of a config.json, or the `general.architecture` of a GGUF file's metadata."""
    return config.text("general.architecture" if "general.architecture" in config else "model_type", "")


def is_draft(config: Config) -> bool:
    """Whether the config describes a network that can only draft for a target."""
    names = f"{architecture_of(config)} {config.get('architectures')} {config.get('speculators_model_type')}"
    return "dflash_config" in config or any(
        word in names.lower() for word in ("dflash", "dspark", "eagle", "assistant", "_mtp", "mtpdraft")
    )


def family_of(config: Config) -> Family:
    """A target's family. A draft is refused."""
    if is_draft(config):
        raise CheckpointError(f"{config.origin} belongs to a draft, not a model; give it as the draft of its target")
    return family_by_name(config)


def family_by_name(config: Config) -> Family:
    """The family of a target, or of an MTP head whose layers are of that family."""
    is_gguf, name = "general.architecture" in config, architecture_of(config)
    known = {each: f for f in FAMILIES for each in (f.gguf_architectures if is_gguf else f.model_types).split()}
    if name not in known:
        raise CheckpointError(
            f"{config.origin}: the architecture {name!r:.80} is not supported; these are: {', '.join(known)}"
        )
    if "quantization_config" in config:
        config.refuse("quantization_config", "use the unquantised model, or a GGUF file")
    return known[name]
