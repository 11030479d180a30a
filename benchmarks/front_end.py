"""Measures the processor time that a cluster's front end and Ray's proxy spend on each request and token.

    python benchmarks/front_end.py URL [--api-key KEY] [--rounds N] [--tokens N] [--json]

Run it on the head, while nothing else uses the cluster. One client sends chat completions without drafts, so that each
token is a message of its own, which is the worst case. That needs a replica that makes under 50 tokens per second,
since a faster one sends them in groups. A token's cost is the difference between long and short requests, divided by
the tokens that they differ in. What the processes spend while idle is subtracted. Each figure is the median of the
rounds.
"""

import argparse
import json
import re
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import psutil
from numpy.typing import NDArray

from tokenleap.cli.terminal import print_table

TITLES = {"proxy": r"ray::ProxyActor", "front end": r"ray::ServeReplica:.*:FrontEnd"}
SHORT, LONG = "Write a long story.", "Write a long story. " * 200
IDLE_SECONDS = 4


class Cost(NamedTuple):
    """Of one request, on average."""

    seconds: NDArray[np.float64]  # [processes]
    prompt_tokens: float
    answer_tokens: float
    elapsed_seconds: float


def find_process(name: str) -> psutil.Process:
    found = [p for p in psutil.process_iter(["cmdline"]) if re.match(TITLES[name], " ".join(p.info["cmdline"] or ()))]
    if len(found) != 1:
        sys.exit(f"this machine must run exactly one {name}, but runs {len(found)}; run this on the cluster's head")
    return found[0]


class Meter:
    def __init__(self, connection: HTTPConnection, key: str) -> None:
        self._connection, self._headers = connection, {"x-api-key": key}
        self._processes = [find_process(name) for name in TITLES]
        self.speeds: list[float] = []  # of the long answers, in tokens per second

    def round(self, num_tokens: int) -> dict[str, NDArray[np.float64]]:
        """Milliseconds of each process, by what they were spent on."""
        before, started = self._used(), time.monotonic()
        time.sleep(IDLE_SECONDS)
        idle = (self._used() - before) / (time.monotonic() - started)
        short, long = self._cost(40, idle, SHORT, 1), self._cost(40, idle, LONG, 1)
        seconds = {
            "idle second": idle,
            "request": short.seconds,
            "1,000 prompt tokens": 1000 * (long.seconds - short.seconds) / (long.prompt_tokens - short.prompt_tokens),
        }
        for name, stream in (("streamed token", True), ("token of a whole answer", False)):
            full = self._cost(3, idle, SHORT, num_tokens, stream=stream)
            self.speeds.append(full.answer_tokens / full.elapsed_seconds)
            seconds[name] = (full.seconds - short.seconds) / (full.answer_tokens - short.answer_tokens)
        return {name: 1000 * values for name, values in seconds.items()}

    def ask(self, text: str, max_tokens: int, *, stream: bool = True) -> dict[str, Any]:
        """Returns the usage."""
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": 0}
        body |= {"draft": "none"} | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})
        self._connection.request("POST", "/v1/chat/completions", json.dumps(body), self._headers)
        response = self._connection.getresponse()
        reply = response.read().decode()
        if response.status != 200:
            sys.exit(f"the cluster answered {response.status}: {reply}")
        return json.loads(re.findall(r"^data: (\{.*)", reply, re.MULTILINE)[-1] if stream else reply)["usage"]

    def _cost(self, count: int, idle: NDArray[np.float64], text: str, max_tokens: int, *, stream: bool = True) -> Cost:
        before, started = self._used(), time.monotonic()
        usages = [self.ask(text, max_tokens, stream=stream) for _ in range(count)]
        elapsed = time.monotonic() - started
        seconds = self._used() - before - idle * elapsed
        tokens = (sum(usage[name] for usage in usages) / count for name in ("prompt_tokens", "completion_tokens"))
        return Cost(seconds / count, *tokens, elapsed / count)

    def _used(self) -> NDArray[np.float64]:
        """User and system time, in all threads."""
        return np.array([sum(process.cpu_times()[:2]) for process in self._processes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--api-key", default="")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=128, help="of a long answer")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with closing(HTTPConnection(urlsplit(args.url).netloc)) as connection:
        meter = Meter(connection, args.api_key)
        for text in (SHORT, LONG):  # so that the prefix cache has them
            meter.ask(text, 1)
        rounds = [meter.round(args.tokens) for _ in range(args.rounds)]
    medians = {name: np.median([each[name] for each in rounds], axis=0).tolist() for name in rounds[0]}
    if args.json:
        print(json.dumps({name: dict(zip(TITLES, values, strict=True)) for name, values in medians.items()}))
    else:
        rows = [(name, *(f"{value:.2f}" for value in values)) for name, values in medians.items()]
        print_table([("milliseconds for each", *TITLES), *rows], left=1)
        print(f"the replica made {np.median(meter.speeds):.0f} tokens per second")


if __name__ == "__main__":
    main()
