"""The metrics, in Prometheus's text format. Import this only to answer a scrape."""

import asyncio
from collections.abc import Mapping
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.telemetry.metrics import BUCKETS_MS, NO_TOOL, ToolMetrics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BOUNDS = (*(str(bound / 1000) for bound in BUCKETS_MS), "+Inf")
_CIRCUIT_STATES = ("closed", "open", "half-open")
_UPSTREAM_STATES = ("up", "connecting", "down")

Series = dict[tuple[str, ...], float]  # By the values of the labels.


async def scrape(gateway: Gateway) -> bytes:
    store_usable = await gateway.store.problem() is None
    out = _Exposition(gateway.audit.chain)  # Each process has its own, and takes up an earlier one after a restart.
    metrics, receivers = gateway.observer.metrics, gateway.observer.webhooks.receivers.items()
    snapshot, events = gateway.snapshots.snapshot, metrics.events
    upstreams = _one_hot({name: each.state for name, each in snapshot.upstreams.items()}, _UPSTREAM_STATES)
    reloads: Series = {("applied",): events.get("reloaded", 0), ("failed",): events.get("reload_failed", 0)}
    results: Series = {(name, result): count for name, each in receivers for result, count in each.results.items()}
    waiting: Series = {(name,): len(each.waiting) for name, each in receivers}

    out.counter("unauthenticated", "Requests with no valid key.", {(): metrics.unauthenticated})
    out.gauge("calls_in_flight", "Calls that have begun and not ended.", {(): gateway.in_flight})
    out.counter("circuits_opened", "Times that a closed circuit opened.", {(): events.get("circuit_opened", 0)})
    out.gauge("upstream_state", "1 for the state that an upstream is in.", upstreams, "upstream", "state")
    out.counter("reloads", "Edits to the files.", reloads, "result")
    out.gauge("files_in_force", "0 while the files on disk are rejected.", {(): not gateway.reloader.rejected})
    out.gauge("store_usable", "0 while the store cannot be used.", {(): store_usable})
    out.gauge("audit_log_usable", "0 while the audit log cannot be written.", {(): gateway.audit.problem is None})
    out.counter("webhooks", "What came of sending webhooks.", results, "receiver", "result")
    out.gauge("webhooks_waiting", "Webhooks not yet delivered or given up.", waiting, "receiver")

    # There may be thousands of tools, so theirs are written from a copy, off the event loop.
    tools = {name: each.copy() for name, each in metrics.tools.items()}
    not_closed = {name: state for name, state in gateway.circuits.not_closed().items() if name in snapshot.entries}
    await asyncio.to_thread(_add_tools, out, tools, not_closed)
    return await asyncio.to_thread(generate_latest, out)


def _add_tools(out: "_Exposition", by_name: Mapping[str, ToolMetrics], not_closed: dict[str, str]) -> None:
    tools = by_name.items()
    calls: Series = {(name, outcome): count for name, tool in tools for outcome, count in tool.outcomes.items()}
    circuits = _one_hot({name: "closed" for name in by_name if name != NO_TOOL} | not_closed, _CIRCUIT_STATES)
    out.counter("calls", "Calls that have ended.", calls, "tool", "outcome")
    out.counter("retries", "Attempts after a call's first.", {(name,): tool.retries for name, tool in tools}, "tool")
    repairs: Series = {(name,): tool.repairs for name, tool in tools}
    out.counter("repairs", "Calls whose arguments were repaired.", repairs, "tool")
    out.gauge("circuit_state", "1 for the state that a circuit is in.", circuits, "tool", "state")
    durations = HistogramMetricFamily(
        "callgate_call_duration_seconds", "How long calls took, retries included.", labels=("worker", "tool")
    )
    for name, tool in tools:
        buckets = list(zip(_BOUNDS, accumulate(tool.buckets), strict=True))
        durations.add_metric((out.worker, name), buckets, tool.total_ms / 1000)
    out.families.append(durations)


class _Exposition:
    def __init__(self, worker: str) -> None:
        self.worker = worker
        self.families: list[Metric] = []

    def collect(self) -> list[Metric]:
        return self.families

    def counter(self, name: str, meaning: str, series: Series, *labels: str) -> None:
        self._add(CounterMetricFamily(f"callgate_{name}", meaning, labels=("worker", *labels)), series)

    def gauge(self, name: str, meaning: str, series: Series, *labels: str) -> None:
        self._add(GaugeMetricFamily(f"callgate_{name}", meaning, labels=("worker", *labels)), series)

    def _add(self, family: CounterMetricFamily | GaugeMetricFamily, series: Series) -> None:
        for labels, value in series.items():
            family.add_metric((self.worker, *labels), value)
        self.families.append(family)


def _one_hot(states: Mapping[str, str], possible: tuple[str, ...]) -> Series:
    return {(name, each): state == each for name, state in states.items() for each in possible}
