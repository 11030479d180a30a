"""A server's settings, checked before a model is loaded."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenleap.checks import check_int, check_number
from tokenleap.engine.batch import MAX_PARALLEL
from tokenleap.engine.core import BatchLimits
from tokenleap.errors import OptionError


@dataclass(frozen=True)
class ServerOptions:
    """docs/server.md describes them."""

    host: str = "127.0.0.1"
    port: int = 8000
    parallel: int = 8
    queue: int = 64
    cache_gb: float | None = None
    isolate: bool = False
    single_user: bool = False
    api_keys: Sequence[str] = field(default=(), repr=False)
    no_api_key: bool = False
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    strict: bool = False
    alias: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # These fields of `Sampling` replace the model's.
    memory_gb: float | None = None
    keep_alive: float = math.inf  # seconds
    allow_pull: bool = False
    allow_delete: bool = False

    @property
    def limits(self) -> BatchLimits:
        return BatchLimits(self.parallel, self.cache_gb, self.isolate)

    def __post_init__(self) -> None:
        check_int("--port", self.port, 0, 65535)
        check_int("--parallel", self.parallel, 1, MAX_PARALLEL)
        check_int("--queue", self.queue, 0)
        if self.cache_gb is not None:
            check_number("--cache-gb", self.cache_gb, 0, 1e6)
        if self.memory_gb is not None:
            check_number("--memory-gb", self.memory_gb, 0, 1e6, above=True)
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.api_keys):
            raise OptionError("--api-key must be printable ASCII with no spaces, and not empty")
        if self.api_keys and self.no_api_key:
            raise OptionError("--no-api-key contradicts --api-key or TOKENLEAP_API_KEY; use one of them")
        if self.isolate and self.single_user:
            raise OptionError("--isolate shares nothing, and --single-user everything; use one of them")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.\-]*://[^/\s]+", origin):
                raise OptionError(f"--allow-origin takes * or an origin such as http://localhost:3000, not {origin!r}")
        for host in self.allowed_hosts:
            if not re.fullmatch(r"\*|[\w.\-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", host):
                raise OptionError(f"--allow-host takes * or a name or address with no port, not {host!r}")
