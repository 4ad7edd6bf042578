"""The metrics, in Prometheus's text format. Import this only to answer a scrape."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from callgate_gateway.telemetry.metrics import BUCKETS_MS, NO_TOOL, ToolMetrics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BOUNDS = (*(str(bound / 1000) for bound in BUCKETS_MS), "+Inf")
_CIRCUIT_STATES = ("closed", "open", "half-open")
_UPSTREAM_STATES = ("up", "connecting", "down")

Series = dict[tuple[str, ...], float]  # By the values of the labels.


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One process at one moment. It is a copy, so that it can be written out off the event loop."""

    worker: str
    tools: Mapping[str, ToolMetrics]
    events: Mapping[str, int]
    unauthenticated: int
    in_flight: int
    circuits: Mapping[str, str]  # Those that are not closed.
    upstreams: Mapping[str, str]
    webhooks: Mapping[str, Mapping[str, int]]  # By receiver, then by result.
    webhooks_waiting: Mapping[str, int]
    files_in_force: bool
    store_usable: bool
    audit_usable: bool

    def to_text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._calls()
        yield from self._health()
        yield from self._webhooks()

    def _calls(self) -> Iterator[Metric]:
        tools = self.tools.items()
        calls: Series = {(name, outcome): count for name, tool in tools for outcome, count in tool.outcomes.items()}
        yield self._counter("calls", "Calls that have ended.", calls, "tool", "outcome")
        durations = HistogramMetricFamily(
            "callgate_call_duration_seconds", "How long calls took, retries included.", labels=("worker", "tool")
        )
        for name, tool in tools:
            buckets = list(zip(_BOUNDS, accumulate(tool.buckets), strict=True))
            durations.add_metric((self.worker, name), buckets, tool.total_ms / 1000)
        yield durations
        retries: Series = {(name,): tool.retries for name, tool in tools}
        yield self._counter("retries", "Attempts after a call's first.", retries, "tool")
        repairs: Series = {(name,): tool.repairs for name, tool in tools}
        yield self._counter("repairs", "Calls whose arguments were repaired.", repairs, "tool")
        yield self._counter("unauthenticated", "Requests with no valid key.", {(): self.unauthenticated})
        yield self._gauge("calls_in_flight", "Calls that have begun and not ended.", {(): self.in_flight})

    def _health(self) -> Iterator[Metric]:
        called = {name: "closed" for name in self.tools if name != NO_TOOL}
        circuits = _one_hot({**called, **self.circuits}, _CIRCUIT_STATES)
        yield self._gauge("circuit_state", "1 for the state that a circuit is in.", circuits, "tool", "state")
        opened: Series = {(): self.events.get("circuit_opened", 0)}
        yield self._counter("circuits_opened", "Times that a closed circuit opened.", opened)
        upstreams = _one_hot(self.upstreams, _UPSTREAM_STATES)
        yield self._gauge("upstream_state", "1 for the state that an upstream is in.", upstreams, "upstream", "state")
        reloads: Series = {
            ("applied",): self.events.get("reloaded", 0),
            ("failed",): self.events.get("reload_failed", 0),
        }
        yield self._counter("reloads", "Edits to the files.", reloads, "result")
        yield self._gauge("files_in_force", "0 while the files on disk are rejected.", {(): self.files_in_force})
        yield self._gauge("store_usable", "0 while the store cannot be used.", {(): self.store_usable})
        yield self._gauge("audit_log_usable", "0 while the audit log cannot be written.", {(): self.audit_usable})

    def _webhooks(self) -> Iterator[Metric]:
        results: Series = {
            (name, result): count for name, each in self.webhooks.items() for result, count in each.items()
        }
        yield self._counter("webhooks", "What came of sending webhooks.", results, "receiver", "result")
        waiting: Series = {(name,): count for name, count in self.webhooks_waiting.items()}
        yield self._gauge("webhooks_waiting", "Webhooks not yet delivered or given up.", waiting, "receiver")

    def _counter(self, name: str, meaning: str, series: Series, *labels: str) -> Metric:
        return self._filled(CounterMetricFamily(f"callgate_{name}", meaning, labels=("worker", *labels)), series)

    def _gauge(self, name: str, meaning: str, series: Series, *labels: str) -> Metric:
        return self._filled(GaugeMetricFamily(f"callgate_{name}", meaning, labels=("worker", *labels)), series)

    def _filled(self, family: CounterMetricFamily | GaugeMetricFamily, series: Series) -> Metric:
        for labels, value in series.items():
            family.add_metric((self.worker, *labels), value)
        return family


def _one_hot(states: Mapping[str, str], possible: tuple[str, ...]) -> Series:
    return {(name, each): state == each for name, state in states.items() for each in possible}
