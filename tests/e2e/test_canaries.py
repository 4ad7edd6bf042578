"""Secrets are planted wherever a call can hold one, and then looked for in everything that the gateway puts out."""

import json

from aiohttp import web

from tests.support.gateway import ALLOW_ALL, KEYS, bearer, schema, tool, write_deployment
from tests.support.http_service import DROP, http_service
from tests.support.mcp_server import stdio_command
from tests.support.server_process import server_process
from tests.support.telemetry import SECRET, TRACE_ID, TRACEPARENT, accept_spans, scrape, spans_at
from tests.support.waiting import until

MARK = "canary"


def canary(place):
    return f"{MARK}-{place}-0123456789abcdef"


def echo(status):
    """An upstream at its worst: it repeats the URL, the headers and the body, and adds secrets of its own."""

    def answer(received):
        said = {"url": received.target, "headers": str(dict(received.headers)), "body": received.body.decode()}
        own = {"access_token": canary("result"), "next": f"https://user:{canary('login')}@db.example/"}
        return web.json_response(said | own, status=status)

    return answer


async def test_no_canary_reaches_a_record_log_line_span_metric_or_webhook(tmp_path, api):
    async with http_service() as collector, http_service() as chat:
        accept_spans(collector)
        collector.next("/v1/traces", lambda _: web.Response(status=503, reason=canary("collector")))
        chat.next(f"/{canary('hook')}", DROP)
        for path, status in (("/login", 200), ("/find", 200), ("/refuse", 401), ("/crash", 500)):
            api.always(path, echo(status))
        marked = schema(code={"type": "string", "writeOnly": True, "maxLength": 40})
        config = write_deployment(
            tmp_path,
            tools=[
                tool("login", "POST", input_schema=marked),
                tool("find"),
                tool("refuse", "POST"),
                tool("refund", "POST"),
                tool("crash", retry={"attempts": 1}, breaker={"failures": 1}),
            ],
            rules=[ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["refund"]}],
            policy={"pauses": [{"id": "stuck", "agents": ["bob"], "failures": 1}]},
            upstreams={
                "api": {"url": f"{api.url}?api_key={canary('url')}", "headers": {"X-Api-Key": canary("header")}},
                "child": {"mcp": {"command": stdio_command(), "env": {"TOKEN": canary("env")}}},
            },
            telemetry={"log_format": "json", "otlp": {"url": collector.url, "headers": {"Key": canary("collector")}}},
            webhooks={"chat": {"url": f"{chat.url}/{canary('hook')}", "secret": SECRET}},
        )
        async with server_process(config) as gateway:
            traced = {"traceparent": TRACEPARENT, "baggage": canary("baggage"), "tracestate": canary("state")}
            secret = {"password": canary("argument")}
            await until(lambda: has_tool(gateway, "child_log"))
            outcomes = [
                await gateway.outcome("login", secret | {"code": canary("marked")}, headers=traced),
                await gateway.outcome("login", {"code": canary("too-long") * 2}),
                await gateway.outcome("find", secret | {"link": f"https://a.example/?token={canary('link')}"}),
                await gateway.outcome("refuse", secret),
                await gateway.outcome("refund", secret, run=canary("header")),
                await gateway.outcome("crash", secret, agent="bob", run="r"),
                await gateway.outcome("child_log", {"text": f"password={canary('stderr')} {canary('env')}"}),
                await gateway.outcome(f"sk-{canary('name')}"),
                await gateway.outcome(f"sk-{canary('path')}", agent=canary("wrong-key")),
            ]
            proxied = await gateway.http.get(f"/proxy/api/find?token={canary('query')}", headers=bearer("alice"))
            async with gateway.mcp() as client:
                over_mcp = await client.call_tool("refuse", {"secret": canary("mcp")}, meta=traced)
            (tmp_path / "tools/tools.json").write_text(json.dumps([tool("broken", effect=canary("header"))]))
            await until(lambda: len(chat.received) >= 4 and "child: password" in gateway.output)
            metrics = await scrape(gateway)
            stored = gateway.stored_bytes()  # With the write-ahead logs, which a clean stop folds away.
            gateway.process.terminate()
            assert await gateway.process.wait() == 0
            await until(gateway.process.stderr.at_eof)

    # Everything happened, and each output arrived.
    failures = ["tool_error", "approval_required", "upstream_failed", "success", "unknown_tool", "unauthenticated"]
    assert outcomes == ["success", "invalid_arguments", "success", *failures]
    assert canary("result") in proxied.text and over_mcp.is_error
    sent_upstream = str([(each.target, dict(each.headers), each.body) for each in api.received])
    for place in ("argument", "marked", "url", "header", "query", "mcp"):
        assert canary(place) in sent_upstream
    records, spans = gateway.audit(), spans_at(collector)
    assert [record["outcome"] for record in records] == [*outcomes, "success", "tool_error"]
    assert all(record["call_id"].encode() in stored for record in records)
    assert len({span.span_id for span in spans}) == len(records) - 1  # A request with no key has no span.
    assert {span.trace_id.hex() for span in spans} == {record["trace_id"] for record in records if record["agent"]}
    assert records[0]["trace_id"] == records[-1]["trace_id"] == TRACE_ID
    events = {each.json["type"] for each in chat.received}
    assert events == {"approval_requested", "circuit_opened", "run_paused", "reload_failed"}
    assert metrics("calls_total", tool="refuse", outcome="tool_error") == 2
    messages = "\n".join(json.loads(line)["message"] for line in gateway.output.splitlines())
    assert all(words in messages for words in ("The webhook chat will be", "NOT in force", "Transient error"))

    outputs = {
        "records": json.dumps([records, gateway.events()]).encode(),
        "database": stored + gateway.stored_bytes(),
        "log": gateway.output.encode(),
        "spans": b"".join(each.body for each in collector.received),
        "metrics": metrics.text.encode(),
        "webhooks": b"".join(each.body + str(dict(each.headers)).encode() for each in chat.received),
    }
    for name, output in outputs.items():
        for planted in (MARK, SECRET.removeprefix("whsec_"), *KEYS.values()):
            at = output.find(planted.encode())
            assert at < 0, (name, output[max(0, at - 200) : at + 100])


async def has_tool(gateway, name):
    return name in await gateway.tool_names()
