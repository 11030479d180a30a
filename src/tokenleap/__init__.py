"""Local language models with exact speculative decoding.

The names below are the public API; every module is internal. They load on first use, so the command starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenleap.errors import CheckpointError, DraftError, OptionError, PromptError, TokenleapError

if TYPE_CHECKING:
    from tokenleap.api.async_engine import AsyncEngine
    from tokenleap.api.embedder import Embedder
    from tokenleap.api.engine import Engine
    from tokenleap.drafters.loading import load_draft
    from tokenleap.engine.sampling import Sampling
    from tokenleap.models.loading import load_model
    from tokenleap.training.api import train

__all__ = [
    "AsyncEngine",
    "CheckpointError",
    "DraftError",
    "Embedder",
    "Engine",
    "OptionError",
    "PromptError",
    "Sampling",
    "TokenleapError",
    "load_draft",
    "load_model",
    "train",
]

_MODULES = {
    "AsyncEngine": "api.async_engine",
    "Embedder": "api.embedder",
    "Engine": "api.engine",
    "Sampling": "engine.sampling",
    "load_draft": "drafters.loading",
    "load_model": "models.loading",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("tokenleap")
    if name not in _MODULES:
        raise AttributeError(f"module 'tokenleap' has no attribute {name!r}")
    return getattr(import_module(f"tokenleap.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
