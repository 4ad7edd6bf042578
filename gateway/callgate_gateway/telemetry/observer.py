"""The one part of telemetry that the rest of the gateway talks to."""

from collections.abc import Container

from callgate_gateway.audit.records import EventRecord
from callgate_gateway.config.deployment import Deployment, InvalidDeployment
from callgate_gateway.core.clock import Clock
from callgate_gateway.telemetry.metrics import Metrics
from callgate_gateway.telemetry.webhooks import Webhooks


class Observer:
    def __init__(self, deployment: Deployment, clock: Clock) -> None:
        """Raises InvalidDeployment if spans are asked for and cannot be exported."""
        self.metrics = Metrics()
        self.webhooks = Webhooks(clock)
        self.spans = None
        if otlp := deployment.settings.telemetry.otlp:
            try:
                from callgate_gateway.telemetry.spans import Spans
            except ModuleNotFoundError:
                advice = "otlp needs a package that is not installed; run: pip install 'callgate[otlp]'"
                raise InvalidDeployment([deployment.source.at("telemetry", "otlp").error(advice)]) from None
            self.spans = Spans(otlp)

    def follow(self, deployment: Deployment, tools: Container[str]) -> None:
        self.metrics.keep_only(tools)
        self.webhooks.configure(deployment.settings.webhooks)

    async def hear(self, event: EventRecord) -> None:
        self.metrics.events[event.action] += 1
        await self.webhooks.announce(event)

    async def close(self) -> None:
        await self.webhooks.close()
        if self.spans:
            await self.spans.close()
