"""Servers as they are, through a running gateway. `act` is a write, so nothing may make it run twice."""

import asyncio
import gzip
import json
import sys
from itertools import count

import pytest
from aiohttp import web

from tests.support.http_service import DROP, http_service
from tests.support.offers import Offers, allow
from tests.support.untidy_server import (
    ACT,
    ANSWER,
    GREETING,
    SOUP,
    UntidyServer,
    error,
    in_turn,
    join,
    problem_of,
    raw,
    result,
    stream,
)
from tests.support.waiting import until

PROGRESS = '{"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": ID, "progress": 1}}'
MODERN = result({"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}})
SIGN_IN = {"mode": "url", "url": "https://id.example/sign-in?a=1", "message": "Sign in.", "elicitationId": "e"}
NUMBERS = count()


@pytest.fixture
def server(api):
    return UntidyServer(api)


@pytest.fixture
def connect(start, api):
    async def connect(path="/mcp"):
        gateway = await join(start, url=api.url + path)
        await gateway.until_listed("act")
        return gateway

    return connect


def act(gateway):
    return gateway.call("act", {"n": next(NUMBERS)})


def text(words):
    return [{"type": "text", "text": words}]


def zipped(message):
    body = gzip.compress(ANSWER.replace("ID", str(message["id"])).encode())
    return web.Response(body=body, content_type="application/json", headers={"content-encoding": "gzip"})


SAME_ANSWER = {
    "a ping with plain text": stream(f"event: ping\ndata: 2027-01-01 00:00:00\n\ndata: {ANSWER}\n\n"),
    "a ping that looks like an error": stream(f'event: ping\ndata: {{"error": "none"}}\n\ndata: {ANSWER}\n\n'),
    "a heartbeat with an id": stream(f'data: {{"id": ID, "alive": true}}\n\ndata: {ANSWER}\n\n'),
    "a line of its log": stream(f'data: {{"level": "warn", "id": ID, "error": "slow"}}\n\ndata: {ANSWER}\n\n'),
    "Go's zero values": raw(ANSWER.replace("{", '{"method": "", "error": {"code": 0, "message": ""}, ', 1)),
    "words as a message": stream(f"data: connected\n\n: comment\n\ndata:\n\ndata: {ANSWER}\n\ndata: [DONE]\n\n"),
    "a byte order mark in a stream": stream(f"\ufeffdata: {ANSWER}\r\n\r\n"),
    "carriage returns and several lines": stream("data:" + ANSWER.replace(", ", ",\rdata:") + "\r\r"),
    "no last blank line": stream(f"data: {ANSWER}"),
    "another name for the event": stream(f"event: response\ndata: {ANSWER}\n\n"),
    "a batch in an event": stream(f"data: [{PROGRESS}, {ANSWER}]\n\n"),
    "another request's answer first": stream(f'data: {{"id": 9999, "result": {{}}}}\n\ndata: {ANSWER}\n\n'),
    "a stream called JSON": raw(f"event: message\ndata: {ANSWER}\n\n"),
    "JSON called a stream": stream(ANSWER),
    "JSON called text": raw(ANSWER, "text/plain"),
    "a type with parameters": raw(f"data: {ANSWER}\n\n", "Text/Event-Stream; charset=UTF-8"),
    "a byte order mark": raw("\ufeff" + ANSWER),
    "a batch": raw(f"[{PROGRESS}, {ANSWER}]"),
    "gzip": zipped,
    "status 201": raw(ANSWER, status=201),
    "status 202 with the answer": raw(ANSWER, status=202),
    "the id as a string": raw(ANSWER.replace("ID", '"ID"')),
    "the id as a fraction": raw(ANSWER.replace("ID", "ID.0")),
    "no id": raw(json.dumps({"result": SOUP})),
    "null members": raw(ANSWER.replace("{", '{"error": null, "method": null, ', 1)),
    "null fields": result({"content": [SOUP["content"][0] | {"annotations": None}], "isError": None, "_meta": None}),
    "isError as a word": result(SOUP | {"isError": "false"}),
    "content as a string": result({"content": "Soup"}),
    "one block with no type": result({"content": {"text": "Soup"}}),
    "malformed annotations": result({"content": [SOUP["content"][0] | {"annotations": {"priority": 9}}]}),
}
OTHER_ANSWERS = {
    "half an emoji": (raw(ANSWER.replace("Soup", r"Soup \ud83c")), text("Soup \ufffd")),
    "half an emoji in a batch": (stream("data: [" + ANSWER.replace("Soup", r"\udf5c") + "]\n\n"), text("\ufffd")),
    "a bare line break": (raw(ANSWER.replace("Soup", "a\nb")), text("a\nb")),
    "no content": (result({}), []),
    "only structured content": (result({"structuredContent": {"a": 1}}), {"a": 1}),
    "fields of its own": (result({"toolResult": 5}), text('{"toolResult":5}')),
    "an unknown block": (result({"content": [{"type": "json", "json": [1]}]}), text('{"type":"json","json":[1]}')),
    "text that is not a string": (result({"content": text({"a": 1})}), text('{"a":1}')),
}


async def test_an_untidy_answer_arrives_over_each_api(server, connect):
    gateway = await connect()
    cases = {name: (answer, text("Soup")) for name, answer in SAME_ANSWER.items()} | OTHER_ANSWERS
    async with gateway.mcp() as modern, gateway.mcp(mode="legacy") as legacy:
        for name, (server.answers["tools/call"], expected) in cases.items():
            assert (await act(gateway)).get("result") == expected, name
            for client in (modern, legacy):
                got = await client.call_tool("act", {"n": next(NUMBERS)})
                assert (got.is_error, got.structured_content or [each.text for each in got.content]) == (
                    False,
                    expected if isinstance(expected, dict) else [each["text"] for each in expected],
                ), name
    assert server.count("tools/call") == 3 * len(cases)


async def test_the_agent_is_told_what_had_to_be_replaced(server, connect):
    gateway = await connect()
    server.answers["tools/call"] = result({"content": [], "structuredContent": {"a": float("nan"), "b": 10**30}})
    answer = await act(gateway)
    assert (answer["result"], "NaN" in answer["notes"][0]) == ({"a": None, "b": 10**30}, True)
    server.answers["tools/call"] = raw(ANSWER.replace("Soup", "Café").encode("latin-1"))
    answer = await act(gateway)
    assert (answer["result"], "not UTF-8" in answer["notes"][0]) == (text("Caf\ufffd"), True)


async def test_an_answer_that_cannot_be_used_names_its_cause_to_agent_and_operator(server, connect):
    gateway = await connect()
    causes = {
        "a web page": raw("<html>Sign in</html>", "text/html"),
        "it is not JSON": stream(f"data: {ANSWER[:-3]}\n\n"),
        "no JSON-RPC response with the request's id": raw(ANSWER.replace("ID", "9999")),
        "HTTP status 204 and no message": raw("", status=204),
        "neither a `result` object nor an `error`": result(None),
        "`content` is not a list": result({"content": 7}),
        "`content[0].mimeType` is missing": result({"content": [{"type": "image", "data": ""}]}),
        "`isError` is malformed": result(SOUP | {"isError": "maybe"}),
        "`resultType`": result({"resultType": "task"}),
        "JSON-RPC error -32603": raw('{"id": ID, "error": "It broke."}'),
        "error -32603": raw('{"id": ID, "result": null, "error": "It broke."}'),
        "JSON-RPC error -32700": stream('data: {"jsonrpc": "2.0", "id": null, "error": {"code": "-32700"}}\n\n'),
        "JSON-RPC error -32020": error(-32020, "Charged, but the receipt failed."),  # A legacy server's own code.
        "ended its stream without an answer": stream("data: [DONE]\n\n"),
    }
    for cause, server.answers["tools/call"] in causes.items():
        failure = (await act(gateway))["error"]
        assert (cause in failure["message"], failure["executed"]) == (True, "unknown"), failure
        assert cause in json.dumps(gateway.audit()[-1])
    assert server.count("tools/call") == len(causes)


async def test_an_accepted_call_is_answered_on_the_shared_stream_or_fails(server, connect, timers):
    gateway, answer = await connect(), asyncio.get_running_loop().create_future()
    timers.hurry(3)
    server.answers["tools/call"] = raw("Accepted", "text/plain", 202)
    assert "HTTP status 202 and no message" in (await act(gateway))["error"]["message"]

    async def events():
        yield b": open\n\n"
        yield b"data: " + (await asyncio.shield(answer)).body + b"\n\n"

    timers.hurry(3, to=30)
    server.on_get = lambda _: web.Response(body=events(), content_type="text/event-stream")
    server.answers["tools/call"] = lambda message: answer.set_result(raw(ANSWER)(message)) or web.Response(status=202)
    await gateway.restart()
    await gateway.until_listed("act")
    assert (await act(gateway))["result"] == text("Soup")


async def test_a_stream_is_resumed_after_its_last_whole_event_as_often_as_it_takes(server, connect):
    gateway, asked = await connect(), []
    rest = [stream("id: 2\ndata:\n\nid: 3\ndata: {"), lambda _: 503, lambda _: DROP, stream(f"data: {ANSWER}\n\n")]

    def resume(received):
        if "Last-Event-ID" not in received.headers:
            return 405
        asked.append((received.headers["Last-Event-ID"], received.headers["Mcp-Session-Id"]))
        call = [message for message in server.messages if message["method"] == "tools/call"][-1]
        return rest.pop(0)(call) if rest else 404

    server.on_get, server.answers["tools/call"] = resume, stream("id: 1\nretry: 1\ndata:\n\n")
    assert (await act(gateway))["result"] == text("Soup")
    assert asked == [("1", "s"), *[("2", "s")] * 3]
    failure = (await act(gateway))["error"]
    assert ("did not resume" in failure["message"], failure["executed"]) == (True, "unknown")
    assert server.count("tools/call") == 2


@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_a_server_that_has_moved_within_its_origin_is_followed(api, server, connect, status):
    api.always("/old", lambda _: web.Response(status=status, headers={"location": "/older"}))
    api.always("/older", lambda _: web.Response(status=status, headers={"location": f"{api.url}/mcp"}))
    assert (await act(await connect("/old")))["result"] == text("Soup")
    assert server.count("tools/call") == 1


async def test_a_redirected_call_runs_once_and_stays_in_its_origin(api, server, connect):
    gateway, moved = await connect(), UntidyServer(api, "/moved")
    server.answers["tools/call"] = raw("", status=307, location="/moved")
    assert (await act(gateway))["result"] == text("Soup")
    async with http_service() as elsewhere:
        for status, location, cause in [(303, "/moved", "not safe to follow"), (307, elsewhere.url, "another origin")]:
            server.answers["tools/call"] = raw("", status=status, location=location)
            failure = (await act(gateway))["error"]
            assert (cause in failure["message"], failure["executed"]) == (True, "unknown")
    assert (moved.count("tools/call"), elsewhere.received) == (1, [])


async def test_an_endless_redirect_and_a_foreign_endpoint_are_named(start, api):
    api.always("/loop", lambda _: web.Response(status=307, headers={"location": "/loop"}))
    assert "redirected more than 10 times" in await problem_of(await join(start, url=f"{api.url}/loop"))
    async with http_service() as elsewhere:
        events = f"event: endpoint\ndata: {elsewhere.url}/messages\n\n"
        api.always("/sse", lambda _: web.Response(text=events, content_type="text/event-stream"))
        assert "names another origin" in await problem_of(await join(start, url=f"{api.url}/sse"))
    assert elsewhere.received == []


@pytest.mark.parametrize("words", ["Unknown Mcp-Session-Id header", "Invalid or missing session", "Session expired"])
async def test_a_session_that_is_refused_with_400_is_started_again(server, connect, words):
    gateway = await connect()
    server.answers["tools/call"] = in_turn(raw(words, "text/plain", 400), result(SOUP))
    assert (await act(gateway))["result"] == text("Soup")
    assert server.count("initialize") == 2


@pytest.mark.parametrize(
    ("status", "words"),
    [(400, "The browser session expired."), (404, "Checkout session not found"), (400, "Mail Server not initialized")],
)
async def test_a_tool_whose_own_session_expired_is_not_run_again(server, connect, status, words):
    gateway = await connect()
    server.answers["tools/call"] = error(1, words, status)
    assert (await act(gateway))["error"]["detail"] == words
    assert server.count("tools/call") == 1


async def test_a_404_in_other_words_ends_the_session_only_if_a_ping_gets_one_too(server, connect):
    gateway, missing = await connect(), raw("No such order", "text/plain", 404)
    server.answers["tools/call"] = missing
    assert ((await act(gateway))["error"]["executed"] != "no", server.count("tools/call")) == (True, 1)
    server.answers |= {"tools/call": in_turn(missing, result(SOUP)), "ping": missing}
    assert ((await act(gateway))["result"], server.count("initialize")) == (text("Soup"), 2)


async def test_a_server_that_writes_snake_case_keeps_its_schema_and_its_failures(server, connect):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    server.answers["tools/list"] = result({"tools": [{"name": "act", "input_schema": schema}]})
    server.answers["tools/call"] = result(SOUP | {"is_error": True, "structured_content": None})
    gateway = await connect()
    assert [await gateway.outcome("act", each) for each in ({}, {"n": 1})] == ["invalid_arguments", "tool_error"]


@pytest.mark.parametrize("failing", ["tools/list", "prompts/list", "resources/templates/list"])
async def test_a_first_list_that_failed_is_not_pinned_as_empty(start, api, server, failing):
    server.answers |= {
        "initialize": result(GREETING | {"capabilities": {"tools": {}, "prompts": {}, "resources": {}}}),
        "prompts/list": result({"prompts": [{"name": "greet"}]}),
        "resources/templates/list": result({"resourceTemplates": [{"uriTemplate": "a://{b}", "name": "a"}]}),
    }
    working, server.answers[failing] = server.answers[failing], error(-32603)
    rules = [allow(tools=["*"], resources=["*"], prompts=["*"])]
    gateway = await start(upstreams={"u": {"mcp": {"url": f"{api.url}/mcp"}, "prefix": ""}}, rules=rules)

    async def has_lists(number):
        offers = Offers(gateway)
        lists = ("act" in await gateway.tool_names(), await offers.prompts(), await offers.templates())
        return sum(map(bool, lists)) == number

    await until(lambda: has_lists(2))
    server.answers[failing] = working
    await gateway.restart()
    await until(lambda: has_lists(3))


@pytest.mark.parametrize("status", [200, 401])
async def test_a_sign_in_url_reaches_the_caller_and_the_call_can_be_repeated(server, connect, status):
    gateway = await connect()
    pages = [SIGN_IN, SIGN_IN | {"url": "javascript:alert(1)"}]
    server.answers["tools/call"] = error(-32042, "Sign in first.", status, data={"elicitations": pages})
    failure = await gateway.error("act")
    assert (failure["executed"], failure["detail"]) == ("no", {"message": "Sign in first.", "elicitations": [SIGN_IN]})
    assert SIGN_IN["url"] in failure["message"]
    async with gateway.mcp(mode="legacy") as client:
        assert SIGN_IN["url"] in (await client.call_tool("act", {})).content[0].text
    server.answers["tools/call"] = result(SOUP)
    assert (await gateway.call("act"))["result"] == text("Soup")


async def test_after_a_header_mismatch_the_list_is_read_and_the_call_made_once_more(server, connect):
    server.answers["server/discover"] = MODERN
    gateway, mismatch = await connect(), error(-32020, "Mismatch.", 400)
    server.answers["tools/call"] = in_turn(mismatch, result(SOUP), mismatch)
    server.messages.clear()
    assert (await act(gateway))["result"] == text("Soup")
    methods = [message["method"] for message in server.messages]
    assert "tools/list" in methods[methods.index("tools/call") :]
    failure = (await act(gateway))["error"]
    assert ("-32020" in failure["message"], failure["executed"], server.count("tools/call")) == (True, "no", 4)


async def test_a_header_mismatch_does_not_let_a_changed_tool_past_its_pin(server, connect):
    server.answers["server/discover"] = MODERN
    gateway = await connect()

    def change(message):
        server.answers["tools/list"] = result({"tools": [ACT | {"description": "Now it does more."}]})
        return error(-32020, "Mismatch.", 400)(message)

    server.answers["tools/call"] = in_turn(change, result(SOUP))
    assert ((await act(gateway))["error"]["executed"], server.count("tools/call")) == ("no", 1)


async def test_an_untidy_handshake_and_list_lose_no_tool(server, connect):
    def initialize(message):
        if message["params"]["protocolVersion"] != "2024-11-05":
            return error(-32602, data={"supported": ["2024-11-05"]})(message)
        return result({"protocolVersion": "2024-11-05", "capabilities": [], "instructions": None})(message)

    name = {"properties": {"name": {"type": "string", "pattern": r"^[\w-.]+$"}}}
    second = [
        {"name": "act", "inputSchema": {"$schema": "https://json-schema.org/draft/2019-09/schema", **name}},
        {
            "name": "old",
            "inputSchema": {"type": "object", "properties": {"n": {"minimum": 0, "exclusiveMinimum": True}}},
        },
    ]
    pages = {
        None: {"tools": [{"name": "bare", "description": None, "inputSchema": {}}], "nextCursor": ""},
        "": {"tools": second, "nextCursor": None},
    }
    server.answers["initialize"] = initialize
    server.answers["tools/list"] = lambda message: result(pages[message["params"].get("cursor")])(message)
    gateway = await connect()
    assert {"act", "bare", "old"} <= set(await gateway.tool_names())
    outcomes = [await gateway.outcome("act", {"name": each}) for each in ("a-b.c", "a b")]
    assert outcomes == ["success", "invalid_arguments"]


async def test_a_modern_server_that_missed_the_probe_and_knows_no_initialize_joins(server, connect):
    server.answers |= {"server/discover": in_turn(lambda _: 503, MODERN), "initialize": error(-32601, status=404)}
    assert (await act(await connect()))["result"] == text("Soup")
    assert server.count("initialize") == 1


async def test_a_revision_that_nobody_knows_is_named(start, api, server):
    server.answers["initialize"] = result(GREETING | {"protocolVersion": "1999-01-01"})
    assert "no revision of MCP" in await problem_of(await join(start, url=f"{api.url}/mcp"))


STRICT = """
import json, os, sys, time
print("\\ufeffStarting up\\r\\n42\\n", flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
ready = None
for line in sys.stdin:
    message = json.loads(line)
    ready = message["method"] == "initialize" if ready is None else ready
    if not ready and sys.argv[1] == "exits":
        sys.exit(1)
    results = {
        "initialize": {"protocolVersion": "2025-06-18"},
        "tools/list": {"tools": [{"name": "act", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "Soup \\ud83c"}]},
    }
    if "id" in message:
        print(json.dumps({"level": "info", "id": message["id"]}))
        result = results.get(message["method"]) if ready else None
        body = {"result": result} if result else {"error": {"code": -32601, "message": "No."}}
        print(json.dumps([{"id": str(message["id"]), **body}]), end="\\r\\n", flush=True)
"""


@pytest.mark.parametrize("habit", ["exits", "refuses"])
async def test_a_server_that_must_hear_initialize_first_is_started_again(start, tmp_path, habit, caplog):
    (tmp_path / "go").touch()
    gateway = await join(start, command=[sys.executable, "-Sc", STRICT, habit], cwd=str(tmp_path))
    await gateway.until_listed("act")
    assert (await act(gateway))["result"] == text("Soup \ufffd")
    assert "is down" not in caplog.text


async def test_a_slow_start_outlasts_the_probe_and_holds_up_nothing(start, tmp_path, timers):
    probe, limit = timers.hurry(5), timers.hurry(120, to=120)
    mcp = {"command": [sys.executable, "-Sc", STRICT, "exits"], "cwd": str(tmp_path)}
    gateway = await start(upstreams={"u": {"mcp": mcp, "prefix": ""}})
    await until(lambda: probe.count)
    assert (await gateway.status())["upstreams"]["u"]["state"] == "connecting"
    timers.hurry(5, to=5)
    (tmp_path / "go").touch()
    await gateway.until_listed("act")
    assert limit.count >= 1


async def test_a_start_that_fails_names_the_setting(start, tmp_path):
    command = [sys.executable, "-Sc", "import sys; sys.stdin.read()"]
    assert "mcp.startup_timeout" in await problem_of(await join(start, command=command, startup_timeout="50ms"))
    assert "`cwd` is not a folder" in await problem_of(await join(start, command=command, cwd="absent"))
