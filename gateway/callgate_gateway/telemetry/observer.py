"""The one part of telemetry that the rest of the gateway talks to."""

from typing import TYPE_CHECKING

from callgate_gateway.audit.records import CallRecord, EventRecord
from callgate_gateway.config.deployment import Deployment, InvalidDeployment
from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import Clock
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.telemetry.metrics import Metrics
from callgate_gateway.telemetry.webhooks import Webhooks

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from callgate_gateway.telemetry.spans import Spans


class Observer:
    def __init__(self, snapshot: Snapshot, clock: Clock) -> None:
        """Raises InvalidDeployment if spans are asked for and cannot be exported."""
        self.metrics = Metrics()
        self.webhooks = Webhooks(clock)
        self._spans = _open_spans(snapshot.deployment)

    def follow(self, snapshot: Snapshot) -> None:
        self.metrics.keep_only(snapshot.tools)
        self.webhooks.configure(snapshot.deployment.settings.webhooks)

    def begin(self, call: Call) -> "Span | None":
        return self._spans.begin(call) if self._spans else None

    def end(self, span: "Span | None", record: CallRecord) -> None:
        self.metrics.count_call(record)
        if self._spans and span:
            self._spans.end(span, record)

    async def hear(self, event: EventRecord) -> None:
        self.metrics.count_event(event)
        await self.webhooks.announce(event)

    async def close(self) -> None:
        await self.webhooks.close()
        if self._spans:
            await self._spans.close()


def _open_spans(deployment: Deployment) -> "Spans | None":
    if (settings := deployment.settings.telemetry.otlp) is None:
        return None
    try:
        from callgate_gateway.telemetry.spans import Spans
    except ModuleNotFoundError:
        advice = "otlp needs a package that is not installed; run: pip install 'callgate[otlp]'"
        raise InvalidDeployment([deployment.source.at("telemetry", "otlp").error(advice)]) from None
    return Spans(settings)
