"""A cluster's front end and replicas in one process, with no Ray, and a way to compare it with one server."""

import asyncio
import pickle
from contextlib import aclosing, contextmanager
from dataclasses import replace
from itertools import count

from support.serving import CHAT, MESSAGES, RESPONSES, TEXT, Server, listening
from tokenleap.ray.dispatch import ReplicaLostError
from tokenleap.ray.front_end import FrontEnd, placement_for
from tokenleap.ray.options import read_options
from tokenleap.ray.replica import Replica

PROTOCOLS = [CHAT, RESPONSES, MESSAGES]
# Ids, times, and the counts that depend on what was cached or drafted.
_VOLATILE = {"id", "item_id", "call_id", "created", "created_at", "sequence_number", "cached_tokens"}
_VOLATILE |= {"accepted_prediction_tokens", "rejected_prediction_tokens"}


def asking(path, text, **fields):
    """The body in which a user says `text`."""
    field = {RESPONSES: "input", TEXT: "prompt"}.get(path)
    return ({field: text} if field else {"messages": [{"role": "user", "content": text}]}) | fields


def comparable(value):
    """A response or a list of events, without what may differ between two runs of one server."""
    if isinstance(value, list | tuple):
        return [comparable(each) for each in value if not _keeps_alive(each)]
    if not isinstance(value, dict):
        return value
    if "cache_read_input_tokens" in value:
        return {"input": value["input_tokens"] + value["cache_read_input_tokens"], "output": value["output_tokens"]}
    return {key: comparable(each) for key, each in value.items() if key not in _VOLATILE}


def _keeps_alive(event):
    return isinstance(event, tuple) and event[0] in ("ping", "response.in_progress")


def by_choice(events):
    """Each choice's events are in order, but those of two choices may interleave in any way."""
    return sorted(events, key=lambda event: [each["index"] for each in event[1].get("choices", [])])


def _sent(value):
    return pickle.loads(pickle.dumps(value))


class Replicas:
    """Does Ray's part. After each update, `loses()` says whether the replica that sent it is lost, and replaced."""

    def __init__(self, engines, options):
        self.placement, self.loses, self.calls = placement_for(options), lambda: False, []
        self.message_sizes = []  # in updates
        self._names = (f"replica {number}" for number in count())
        self.running = {next(self._names): Replica(engine._core, options.replica.limits) for engine in engines}
        self.report()

    def report(self):
        self.placement.update({name: replica.gauges() for name, replica in self.running.items()})

    async def generate(self, ticket, requests, outputs):
        name = self.placement.rank(ticket)[0]
        self.placement.accepted(ticket, name)
        self.calls.append(name)
        async with aclosing(self.running[name].generate(ticket, *_sent((requests, outputs)))) as messages:
            async for message in messages:
                self.message_sizes.append(len(message))
                for progress in _sent(message):
                    yield [progress]
                    if self.loses():
                        self._replace(name)
                        raise ReplicaLostError

    def _replace(self, name):
        if name in self.running:
            self.running[next(self._names)] = self.running.pop(name)
            self.report()


@contextmanager
def in_cluster(engines, **arguments):
    """Yields a server, with its `replicas`."""
    options = read_options({"model": "unused", "replicas": len(engines)} | arguments)
    replicas = Replicas(engines, options)
    try:
        description = _sent(asyncio.run(next(iter(replicas.running.values())).describe(0)))
        front_end = FrontEnd(lambda *call: replicas.generate(*call), replicas.placement, description, options)
        with listening(front_end, replace(options.server, port=0)) as port:
            server = Server(port)
            server.replicas = replicas
            yield server
        front_end.close()
    finally:
        for replica in replicas.running.values():
            replica.stop()
