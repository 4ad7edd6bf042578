import asyncio

import pytest

from tests.support.gateway import KEYS, bearer, tool

MCP_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


@pytest.fixture
async def gateway(start):
    return await start(tool("save", "POST"), allowed_origins=["https://app.example"])


@pytest.mark.parametrize("body", [b"", b"null", b'""', b" \r\n", b"\xef\xbb\xbf{}"])
async def test_no_arguments_mean_an_empty_object(gateway, api, body):
    assert (await gateway.post("save", content=body)).status_code == 200
    assert api.received[0].body == b"{}"


@pytest.mark.parametrize(
    "body", [b'{"a": 1', b"[]", b'"text"', b"7", b'{"a": NaN}', b'{"a": 1e999}', b'{"a": "\xff"}', b'{"a": "\\ud800"}']
)
async def test_a_body_that_is_no_json_object_is_malformed_and_recorded(gateway, api, body):
    response = await gateway.post("save", content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "malformed_request")
    assert [record["outcome"] for record in gateway.audit()] == ["malformed_request"]
    assert api.received == []


@pytest.mark.parametrize("path", ["/v1/tools/save", "/mcp"])
async def test_an_oversized_body_is_refused_before_it_is_sent(gateway, path):
    reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
    head = (
        f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEYS['alice']}\r\nContent-Length: 5000000\r\n\r\n"
    )
    writer.write(head.encode())
    assert b" 413 " in await reader.readline()
    writer.close()


async def test_a_body_of_unstated_length_or_great_depth_is_too_large(gateway):
    async def chunks():
        for _ in range(5):
            yield b" " * (1 << 20)

    for content in (chunks(), b'{"a":' * 500_000):
        assert (await gateway.post("save", content=content)).json()["error"]["code"] == "too_large"


@pytest.mark.parametrize("headers", [{}, bearer("wrong"), bearer("admin"), {"Authorization": KEYS["alice"]}])
async def test_no_endpoint_serves_without_an_agents_key(gateway, headers):
    for method, path in [("POST", "/v1/tools/save"), ("GET", "/v1/tools"), ("POST", "/mcp")]:
        response = await gateway.http.request(method, path, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthenticated")
    assert [record["outcome"] for record in gateway.audit()] == ["unauthenticated"] * 3


async def test_a_flood_without_a_key_is_counted_and_not_stored(gateway, clock):
    for _ in range(50):
        await gateway.post("save", agent="wrong")
    clock.advance(60)
    await gateway.post("save", agent="wrong")
    records = gateway.audit()
    assert len(records) == 31
    assert records[-1]["notes"][1].startswith("20 more")


@pytest.mark.parametrize(
    ("origin", "status"),
    [("https://evil.example", 403), ("null", 403), ("https://app.example", 200), ("http://localhost:6274", 200)],
)
async def test_the_mcp_endpoint_checks_the_origin(gateway, origin, status):
    response = await gateway.http.post("/mcp", json=PING, headers={**MCP_HEADERS, **bearer("alice"), "Origin": origin})
    assert response.status_code == status


@pytest.mark.parametrize(("arguments", "outcome"), [("", "success"), (None, "success"), ([1], "malformed_request")])
async def test_odd_mcp_arguments_are_never_a_protocol_error(gateway, arguments, outcome):
    message = {**PING, "method": "tools/call", "params": {"name": "save", "arguments": arguments}}
    response = await gateway.http.post("/mcp", json=message, headers={**MCP_HEADERS, **bearer("alice")})
    assert '"result"' in response.text
    assert gateway.audit()[0]["outcome"] == outcome


@pytest.mark.parametrize(
    ("headers", "path", "meta", "run_id"),
    [
        ({"X-Run-Id": "header"}, "/runs/url/mcp", {"dev.callgate/run": "meta"}, "header"),
        ({}, "/runs/url/mcp", {"dev.callgate/run": "meta"}, "url"),
        ({}, "/mcp", {"dev.callgate/run": "meta", "vscode.conversationId": "chat"}, "meta"),
        ({}, "/mcp", {"vscode.conversationId": "chat"}, "chat"),
        ({}, "/mcp", {"x-codex-turn-metadata": {"thread_id": "thread"}}, "thread"),
        ({}, "/mcp", None, "implicit"),
    ],
)
async def test_the_run_id_is_the_first_that_is_given(gateway, headers, path, meta, run_id):
    async with gateway.mcp(path=path, headers=headers) as client:
        await client.call_tool("save", meta=meta)
    assert gateway.audit()[0]["run_id"] == run_id


@pytest.mark.parametrize(
    ("number", "sent"),
    [
        ("0.10000000000000001", "0.1"),
        ("9007199254740993.0", "9007199254740993"),
        ("0.0", "0.0"),
        ("12345678901234567.89", None),
        ("1e-400", None),
    ],
)
async def test_a_number_is_never_silently_changed(gateway, api, number, sent):
    await gateway.post("save", content=f'{{"n": [{number}]}}')
    assert [received.body.decode() for received in api.received] == ([f'{{"n":[{sent}]}}'] if sent else [])


async def test_a_body_that_stalls_times_out(gateway, timers):
    timers.hurry(10, to=0.05)
    reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
    head = f"POST /v1/tools/save HTTP/1.1\r\nAuthorization: Bearer {KEYS['alice']}\r\nContent-Length: 9\r\n\r\n{{"
    writer.write(head.encode())
    assert b" 400 " in await reader.readline()
    writer.close()


async def test_a_name_with_a_line_break_is_an_unknown_tool_in_the_log(gateway):
    assert await gateway.outcome("a%0Ab") == "unknown_tool"
    assert gateway.audit()[0]["tool"] == "a\N{REPLACEMENT CHARACTER}b"
