"""Reading what a gateway's telemetry sends, with each format's own parser."""

from base64 import b64encode

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import bearer
from tests.support.needs import module

TRACE_ID, SPAN_ID = "0123456789abcdef" * 2, "fedcba9876543210"
TRACEPARENT = f"00-{TRACE_ID}-{SPAN_ID}-01"
SIGNING_KEY = b"a signing key that is long enough"
SECRET = "whsec_" + b64encode(SIGNING_KEY).decode()


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The value of the one series with these labels."""
        (value,) = [
            sample.value
            for sample in self.samples
            if sample.name == f"callgate_{name}" and labels.items() <= sample.labels.items()
        ]
        return value


async def scrape(gateway):
    return Scrape((await gateway.http.get("/metrics", headers=bearer("auditor"))).raise_for_status().text)


def accept_spans(collector, path="/v1/traces"):
    module("opentelemetry.sdk")
    collector.always(path, lambda _: web.Response(content_type="application/x-protobuf"))


def spans_at(collector):
    service = module("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    exports = [service.ExportTraceServiceRequest.FromString(request.body) for request in collector.received]
    scopes = [scope for export in exports for resource in export.resource_spans for scope in resource.scope_spans]
    return [span for scope in scopes for span in scope.spans]


def attributes(span):
    def plain(value):
        kind = value.WhichOneof("value")
        return [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)

    return {attribute.key: plain(attribute.value) for attribute in span.attributes}
