import json

import pytest
from starlette.responses import Response

from callgate_gateway.api.mcp.notifications import MAX_WAITING
from tests.support.internals import progress_kept_unread
from tests.support.mcp_wire import events, legacy, modern, open_session

SECRET = "upstream-token-0123456789"
both_versions = pytest.mark.parametrize("mode", ["auto", "legacy"])


async def progress_of(gateway, mode, name, arguments):
    heard = []

    async def hear(*report):
        heard.append(report)

    async with gateway.mcp(mode=mode) as client:
        assert not (await client.call_tool(name, arguments, progress_callback=hear)).is_error
    return heard


@both_versions
async def test_progress_keeps_increasing_when_the_gateway_retries(governing, server, mode):
    gateway = await governing({"name": "progress", "effect": "read"})

    def die_after_two_steps(message):
        if message["method"] != "tools/call":
            return None
        server.intercept = None
        token = message["params"]["_meta"]["progressToken"]
        reports = [
            {"method": "notifications/progress", "params": {"progressToken": token, "progress": n}} for n in (1, 2)
        ]
        return Response("".join(f"data: {json.dumps(each)}\n\n" for each in reports), media_type="text/event-stream")

    server.intercept = die_after_two_steps
    heard = await progress_of(gateway, mode, "progress", {"steps": 4})
    assert heard == [(1, None, None), (2, None, None), (3, 4, "step 3"), (4, 4, "step 4")]
    assert gateway.audit()[0]["attempts"] == 2


async def test_a_caller_that_asks_for_no_reports_gets_none(governing):
    gateway = await governing()
    response = await gateway.http.post("/mcp", **modern("tools/call", name="narrate", arguments={"text": "a"}))
    assert response.json()["result"]["structuredContent"] == {"text": "a"}


@both_versions
async def test_reports_lose_secrets_and_logs_keep_to_the_level_asked_for(governing, mode):
    gateway = await governing(settings={"headers": {"Authorization": f"Bearer {SECRET}"}})
    params = {"name": "narrate", "arguments": {"text": f"Using {SECRET}"}}
    if mode == "legacy":
        session = await open_session(gateway)
        await gateway.http.post("/mcp", **legacy(session, id=1, method="logging/setLevel", params={"level": "info"}))
        request = legacy(session, id=2, method="tools/call", params={**params, "_meta": {"progressToken": 0}})
    else:
        request = modern("tools/call", **params)
        request["json"]["params"]["_meta"] |= {"progressToken": 0, "io.modelcontextprotocol/logLevel": "info"}
    *reports, answer = [event async for event in events(await gateway.http.post("/mcp", **request))]
    assert [report["params"] for report in reports] == [
        {"progressToken": 0, "progress": 1, "message": "Using [redacted]"},
        {"level": "error", "data": {"said": "Using [redacted]"}},
    ]
    assert "result" in answer


@pytest.mark.parametrize(("words", "kept"), [("short", MAX_WAITING), ("x" * 600_000, 2)], ids=["many", "large"])
async def test_a_caller_that_does_not_read_never_holds_up_the_tool(words, kept):
    assert await progress_kept_unread([words] * 1000) == kept
