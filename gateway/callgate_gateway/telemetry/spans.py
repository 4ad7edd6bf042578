"""A span for each call, exported over OTLP/HTTP. Importing this needs callgate[otlp]."""

import asyncio
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from yarl import URL

from callgate_gateway.audit.records import INPUT_REQUIRED, SUCCESS, CallRecord
from callgate_gateway.config.telemetry import OtlpSettings
from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.trace import TRACEPARENT, Trace

_OPERATION = "execute_tool"
_MCP_METHOD = "tools/call"
_EXPORT_SECONDS = 5


class Spans:
    def __init__(self, settings: OtlpSettings) -> None:
        url = URL(settings.url)
        endpoint = str(url.with_path("/v1/traces", keep_query=True)) if url.path == "/" else settings.url
        exporter = OTLPSpanExporter(endpoint, headers=settings.headers, timeout=_EXPORT_SECONDS)
        resource = Resource.create({"service.name": settings.service_name, "service.version": version("callgate")})
        # Never the global provider: libraries would add spans of their own, which nothing has redacted.
        self._provider = TracerProvider(ParentBasedTraceIdRatio(settings.sample), resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("callgate")

    def begin(self, call: Call) -> tuple[Trace | None, Callable[[CallRecord], None]]:
        """The trace names the new span, so that the upstream's spans are its children. The function ends it."""
        kind = SpanKind.INTERNAL if call.stands_in_for else SpanKind.SERVER
        parent = TraceContextTextMapPropagator().extract({TRACEPARENT: call.trace.traceparent} if call.trace else {})
        span = self._tracer.start_span(_OPERATION, parent, kind)
        if (ours := span.get_span_context()).is_valid:  # It is not under OTEL_SDK_DISABLED.
            return Trace(f"{ours.trace_id:032x}", f"{ours.span_id:016x}", ours.trace_flags), partial(self._end, span)
        return call.trace, partial(self._end, span)

    def _end(self, span: Span, record: CallRecord) -> None:
        """Described from the audit record, so that a span shows nothing that redaction has not seen."""
        if not span.is_recording():
            return
        tool = record.effect and record.tool  # Only a tool that exists is named.
        method = _MCP_METHOD if record.door == "mcp" and not record.stands_in_for else None
        failure = None if record.outcome in (SUCCESS, INPUT_REQUIRED) else record.outcome
        attributes = {
            "gen_ai.operation.name": _OPERATION,
            "gen_ai.tool.name": tool,
            "gen_ai.tool.call.id": record.call_id,
            "gen_ai.agent.name": record.agent,
            "gen_ai.conversation.id": None if record.run_id == IMPLICIT_RUN else record.run_id,
            "mcp.method.name": method,
            "error.type": failure,
            "callgate.door": record.door,
            "callgate.outcome": record.outcome,
            "callgate.executed": record.executed,
            "callgate.upstream": record.upstream,
            "callgate.effect": record.effect,
            "callgate.rule": record.rule,
            "callgate.approval_id": record.approval_id,
            "callgate.repaired": record.repaired,
            "callgate.attempts": record.attempts,
            "callgate.attempt_outcomes": [each.outcome for each in record.tries] or None,
        }
        span.update_name(" ".join(filter(None, (method or _OPERATION, tool))))
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if failure:
            span.set_status(StatusCode.ERROR)
        span.end()

    async def close(self) -> None:
        """Exports what is still waiting."""
        await asyncio.to_thread(self._provider.shutdown)
