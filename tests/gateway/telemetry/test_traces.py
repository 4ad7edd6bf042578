import sys

import pytest

from callgate_gateway.config.deployment import InvalidDeployment
from callgate_gateway.core.trace import read_trace
from tests.support import mcp_wire
from tests.support.gateway import bearer, tool
from tests.support.mcp_server import http_server
from tests.support.telemetry import SPAN_ID, TRACE_ID, TRACEPARENT, accept_spans, attributes, spans_at

OTHER = f"00-{'1' * 32}-{'2' * 16}-01"
SERVER, INTERNAL, ERROR = 2, 1, 2


@pytest.fixture
def exporting(start, receiver):
    accept_spans(receiver)
    return lambda *tools, **otlp: start(*tools, telemetry={"otlp": {"url": receiver.url, **otlp}})


async def over_mcp(gateway, name, headers=None, **meta):
    request = mcp_wire.modern("tools/call", name=name, arguments={})
    request["json"]["params"]["_meta"] |= meta
    request["headers"] |= headers or {}
    return (await gateway.http.post("/mcp", **request)).raise_for_status()


@pytest.mark.parametrize(
    "given",
    [
        None,
        5,
        "",
        TRACEPARENT.upper(),
        TRACEPARENT[:-1],
        TRACEPARENT + "\n",
        TRACEPARENT + "-more",
        "ff" + TRACEPARENT[2:],
        f"00-{'0' * 32}-{SPAN_ID}-01",
        f"00-{TRACE_ID}-{'0' * 16}-01",
    ],
)
def test_a_malformed_traceparent_is_no_trace(given):
    assert read_trace(given) is None


def test_a_later_version_is_read_for_what_is_known_of_it():
    assert read_trace(f"01-{TRACE_ID}-{SPAN_ID}-fd-more").traceparent == TRACEPARENT


async def test_with_no_exporter_every_endpoint_passes_the_trace_on_and_nothing_else(start, api):
    gateway = await start(tool("read", loop=False))
    for traceparent in (TRACEPARENT, "not a trace"):
        headers = {"traceparent": traceparent, "tracestate": "a=b", "baggage": "user=ada"}
        await gateway.call("read", headers=headers)
        await gateway.http.get("/proxy/api/read", headers=bearer("alice") | headers)
        await over_mcp(gateway, "read", headers)
        await over_mcp(gateway, "read", **headers)
    assert [each.headers.get("traceparent") for each in api.received] == [TRACEPARENT] * 4 + [None] * 4
    assert not any("baggage" in each.headers or "tracestate" in each.headers for each in api.received)
    assert [record["trace_id"] for record in gateway.audit()] == [TRACE_ID] * 4 + [None] * 4


async def test_a_refusal_is_recorded_with_its_trace(start):
    gateway = await start()
    assert await gateway.outcome("read", [], headers={"traceparent": TRACEPARENT}) == "malformed_request"
    assert gateway.audit()[0]["trace_id"] == TRACE_ID


@pytest.mark.parametrize("legacy", [False, True])
async def test_an_mcp_upstream_gets_the_trace_in_meta(start, legacy, caplog):
    async with http_server(legacy) as upstream:
        gateway = await start(upstreams={"remote": {"mcp": {"url": upstream.url}}})
        odd = {"baggage": "my own words", "tracestate": "my own words"}
        await over_mcp(gateway, "remote_echo", {"traceparent": OTHER}, traceparent=TRACEPARENT, **odd)
        ((_, sent),) = [each for each in upstream.requests if each[1].get("method") == "tools/call"]
    assert sent["params"]["_meta"]["traceparent"] == TRACEPARENT
    assert "my own words" not in str(sent) + caplog.text


async def test_a_span_stands_between_the_caller_and_the_upstream(exporting, receiver, api):
    gateway = await exporting(tool("read"), headers={"Authorization": "Bearer collector-key"})
    api.next("/read", 503)
    answer = await gateway.call("read", {"q": "east"}, run="r1", headers={"traceparent": TRACEPARENT})
    await gateway.stop()
    (span,) = spans_at(receiver)
    assert (span.name, span.kind, span.status.code) == ("execute_tool read", SERVER, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE_ID, SPAN_ID)
    assert [each.headers["traceparent"] for each in api.received] == [f"00-{TRACE_ID}-{span.span_id.hex()}-01"] * 2
    assert attributes(span) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "read",
        "gen_ai.tool.call.id": answer["call_id"],
        "gen_ai.agent.name": "alice",
        "gen_ai.conversation.id": "r1",
        "callgate.door": "http",
        "callgate.outcome": "success",
        "callgate.executed": "yes",
        "callgate.upstream": "api",
        "callgate.effect": "read",
        "callgate.rule": "everything",
        "callgate.repaired": False,
        "callgate.attempts": 2,
        "callgate.attempt_outcomes": [each["outcome"] for each in gateway.audit()[0]["tries"]],
    }
    assert (receiver.received[0].target, receiver.received[0].headers["Authorization"]) == (
        "/v1/traces",
        "Bearer collector-key",
    )


async def test_a_call_with_no_trace_starts_one_and_an_unknown_tool_is_not_named(exporting, receiver):
    gateway = await exporting()
    await over_mcp(gateway, "invented")
    await gateway.stop()
    (span,) = spans_at(receiver)
    assert (span.name, span.parent_span_id, span.status.code) == ("tools/call", b"", ERROR)
    assert attributes(span).items() >= {"error.type": "unknown_tool", "mcp.method.name": "tools/call"}.items()
    assert gateway.audit()[0]["trace_id"] == span.trace_id.hex()
    assert b"invented" not in receiver.received[0].body


async def test_a_fallback_is_a_child_of_the_call_it_stands_in_for(exporting, receiver, api):
    gateway = await exporting(tool("read", fallback="cache", retry={"attempts": 1}), tool("cache"))
    api.always("/read", 500)
    await gateway.call("read")
    await gateway.stop()
    second, first = spans_at(receiver)
    assert (second.name, second.kind, second.parent_span_id) == ("execute_tool cache", INTERNAL, first.span_id)


async def test_the_callers_choice_to_sample_comes_before_the_setting(exporting, receiver, api):
    gateway = await exporting(tool("read", loop=False), sample=0)
    for headers in ({}, {"traceparent": OTHER[:-1] + "0"}, {"traceparent": TRACEPARENT}):
        await gateway.call("read", headers=headers)
    await gateway.stop()
    assert [span.trace_id.hex() for span in spans_at(receiver)] == [TRACE_ID]
    assert [int(each.headers["traceparent"][-2:], 16) & 1 for each in api.received] == [0, 0, 1]


async def test_export_without_its_extra_stops_the_start(exporting, monkeypatch):
    monkeypatch.delitem(sys.modules, "callgate_gateway.telemetry.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    with pytest.raises(InvalidDeployment, match=r"callgate\.yaml:\d+.*pip install 'callgate\[otlp\]'"):
        await exporting()
