"""What `/metrics` reports."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenleap.chat.answer import Answer

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_GAUGES = {
    "requests_running": "Choices that are in the batch",
    "requests_waiting": "Choices that wait to join the batch",
    "cache_slots": "Texts in the prefix cache",
    "cache_bytes": "Memory of the prefixes that no running choice uses",
    "cache_allocated_bytes": "Memory of all caches, running or idle",
    "cache_budget_bytes": "The most memory that caches should have",
}


class _Gauges(Collector):
    def __init__(self, read: Callable[[], Mapping[str, Mapping[str, float]]], label: str) -> None:
        self._read, self._label = read, label

    def collect(self) -> Iterator[GaugeMetricFamily]:
        engines = self._read()
        for name, description in _GAUGES.items():
            family = GaugeMetricFamily(f"tokenleap_{name}", description)
            for engine, values in engines.items():
                if name in values:
                    family.add_sample(family.name, {self._label: engine} if engine else {}, values[name])
            yield family


class Metrics:
    """`gauges` returns each core's, by the name of its replica or model, which `label` says. A lone core's is empty."""

    def __init__(self, gauges: Callable[[], Mapping[str, Mapping[str, float]]], label: str = "replica") -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"tokenleap_{name}", description, labels, registry=registry)

        self.responses = counter("http_responses", "HTTP responses", "status")
        self._answers = counter("answers", "Choices that have ended", "reason")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached or not")
        self._cached = counter("cached_tokens", "Tokens of prompts that the prefix cache held")
        self._generated = counter("generated_tokens", "Tokens of answers")
        self.embedded_tokens = counter("embedded_tokens", "Tokens that were embedded or reranked")
        self._steps = counter("steps", "Passes after prefill, counted for each choice that took part")
        self._drafted = counter("drafted_tokens", "Proposals that the target verified", "drafter")
        self._accepted = counter("accepted_tokens", "Proposals that were accepted", "drafter")
        self.first_token_seconds = Histogram(
            "tokenleap_first_token_seconds",
            "Time from joining the queue to the first token",
            buckets=_SECONDS,
            registry=registry,
        )
        registry.register(_Gauges(gauges, label))

    def record(self, answer: Answer, reason: str) -> None:
        """Adds a choice that has ended to the counters."""
        stats = answer.stats
        self._answers.labels(reason).inc()
        self._prompt.inc(stats.prompt_tokens)
        self._cached.inc(stats.cached_tokens)
        self._generated.inc(stats.generated)
        self._steps.inc(stats.steps)
        for name, drafter in stats.by_drafter.items():
            self._drafted.labels(name).inc(drafter.drafted)
            self._accepted.labels(name).inc(drafter.accepted)
