"""What each file of this folder tells the loader about its architecture."""

from collections.abc import Callable
from typing import NamedTuple

from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models.decoder import LayerBuilder, Network
from tokenleap.models.parameters import Parameters


class Family(NamedTuple):
    model_types: str  # separated by spaces
    gguf_architectures: str  # likewise
    standardise: Callable[[Checkpoint], Checkpoint]  # converts to the standard layout: see `layouts`
    build: Callable[[Config, Parameters], Network]
    settings: type  # its own config keys, and the values that it refuses: see `Config.typed`
    mtp_layer: LayerBuilder | None = None  # builds an MTP head's layer, if the family can have one
    gguf_keys: tuple[str, ...] = ()  # those that it reads, of the ones that `layouts.check_supported` refuses
    quant_method: str = "fp8"  # the one `quantization_config` that its safetensors may have
