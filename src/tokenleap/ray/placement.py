"""Which replica should get a request: the one that holds its prefix, unless that one is overloaded."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import ClassVar

from tokenleap.ray.prompt_index import Overlap, PromptIndex, Routed

_LOAD_TOKENS = 256  # A shared opening of this length is worth sharing passes with one more choice.
_LEAST_TOKENS = 64  # A difference of fewer is not worth following.


@dataclass(eq=False)
class Call:
    """One HTTP request's choices on their way to a replica, or running there."""

    ticket: int
    prompt: Routed
    num_choices: int
    replica: str | None = None


@dataclass
class _Known:
    gauges: Mapping[str, float] = field(default_factory=dict)
    prompts: PromptIndex = field(default_factory=PromptIndex)
    load: int = 0  # choices
    last_ticket: int = -1


class Placement:
    """The front end and Ray's router share it, from their two threads. Replicas are known by their names.

    Only replicas with the `fingerprint` count, since during an update some may still run another model.
    """

    current: ClassVar["Placement"]  # Ray makes the router, which finds the front end's here.

    def __init__(self, fingerprint: str, parallel: int, *, by_prefix: bool) -> None:
        self.fingerprint = fingerprint
        self._parallel, self._by_prefix = parallel, by_prefix
        self._replicas: dict[str, _Known] = {}
        self._failed: set[str] = set()  # Ray may still list these.
        self._calls: dict[int, Call] = {}
        self._tickets = count()
        self._lock = threading.Lock()

    @property
    def num_replicas(self) -> int:
        return len(self._replicas)

    def gauges(self) -> dict[str, Mapping[str, float]]:
        with self._lock:
            return {name: known.gauges for name, known in self._replicas.items()}

    def update(self, gauges: Mapping[str, Mapping[str, float]]) -> None:
        """Takes the replicas that Ray says are running, each with what it last reported."""
        with self._lock:
            self._failed &= gauges.keys()
            before = self._replicas
            self._replicas = {name: before.get(name) or self._new(name) for name in gauges if name not in self._failed}
            for name, known in self._replicas.items():
                known.gauges = gauges[name]

    def exclude(self, replica: str) -> None:
        """For one that has failed for good, which Ray may take a while to notice."""
        with self._lock:
            self._failed.add(replica)
            self._replicas.pop(replica, None)

    @contextmanager
    def call(self, prompt: Routed | None = None, num_choices: int = 0) -> Iterator[Call]:
        """Its choices count as its replica's load until the block ends."""
        call = Call(next(self._tickets), prompt if prompt and self._by_prefix else Routed(), num_choices)
        with self._lock:
            self._calls[call.ticket] = call
        try:
            yield call
        finally:
            with self._lock:
                self._move(self._calls.pop(call.ticket), None)

    def rank(self, ticket: int) -> list[str]:
        """The replicas, the best first. The call counts as that one's load at once, or a burst would all go to one."""
        with self._lock:
            if not (call := self._calls.get(ticket)) or not self._replicas:
                return []
            self._move(call, None)
            replicas = self._replicas
            matches = {
                name: known.prompts.match(call.prompt) if call.prompt.keys else Overlap(0, False)
                for name, known in replicas.items()
            }
            longest = max(match.length for match in matches.values())
            least = min(known.load for known in replicas.values())
            # Overloaded is having to wait while another replica has room, or a whole batch longer than elsewhere.
            limit = self._parallel if least < self._parallel else least + self._parallel

            def order(name: str) -> tuple[bool, bool, int, int]:
                known, (length, continues) = replicas[name], matches[name]
                cost = known.load * _LOAD_TOKENS - length // _LEAST_TOKENS * _LEAST_TOKENS
                return known.load >= limit, not (continues and length == longest), cost, known.last_ticket

            ranked = sorted(replicas, key=order)
            self._move(call, ranked[0])
            return ranked

    def accepted(self, ticket: int, replica: str) -> None:
        with self._lock:
            if call := self._calls.get(ticket):
                self._move(call, replica)
                if call.prompt.keys and (known := self._replicas.get(replica)):
                    known.prompts.add(call.prompt.keys)

    def answered(self, call: Call, keys: bytes) -> None:
        """Takes the keys of a chat's prompt with its answer, since its next turn may share nothing short of those."""
        with self._lock:
            if call.prompt.opening is not None and (known := self._replicas.get(call.replica or "")):
                known.prompts.add(keys)

    def _new(self, name: str) -> _Known:
        return _Known(load=sum(call.num_choices for call in self._calls.values() if call.replica == name))

    def _move(self, call: Call, replica: str | None) -> None:
        if known := self._replicas.get(call.replica or ""):
            known.load -= call.num_choices
        call.replica = replica
        if known := self._replicas.get(replica or ""):
            known.load += call.num_choices
            known.last_ticket = max(known.last_ticket, call.ticket)
