import asyncio
import random
import socket
from urllib.parse import urlsplit

import pytest
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse

from callgate_gateway.core.result import HttpReply
from callgate_gateway.upstreams.delivery import Attempt, Fault
from tests.support.mcp_client import call, http, running
from tests.support.mcp_server import http_server, tool
from tests.support.waiting import until

both_versions = pytest.mark.parametrize("legacy", [False, True], ids=["modern", "legacy"])


def on(method, respond):
    return lambda message: respond(message) if message.get("method") == method else None


def result(message, value):
    return JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": value})


def received(server, method):
    return [headers for headers, message in server.requests if message.get("method") == method]


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


async def test_twenty_calls_to_a_restarted_server_share_one_handshake(closed_port):
    async with running(http(f"http://127.0.0.1:{closed_port}/mcp"), wait=False) as upstream:
        async with http_server(legacy=True, port=closed_port) as first:
            await until(lambda: len(received(first, "tools/list")) == 6)  # Both listings are over.
            await call(upstream, "echo")
        async with http_server(legacy=True, port=closed_port) as second:
            answers = await asyncio.gather(*(call(upstream, "echo", n=n) for n in range(20)))
    assert answers == [{"n": n} for n in range(20)]
    assert (len(received(second, "initialize")), len(second.calls), len(received(second, "tools/call"))) == (1, 20, 40)


@pytest.mark.parametrize("refusal", [Response(status_code=404), Response("No valid session ID provided", 400)])
async def test_a_server_that_always_forgets_is_asked_only_twice(refusal):
    async with http_server(legacy=True) as server, running(http(server.url)) as upstream:
        server.intercept = on("tools/call", lambda _: refusal)
        attempt = Attempt({})
        assert ((await upstream.send("echo", attempt)).fault, attempt.sent) == (Fault.UNREACHABLE, False)
        assert len(received(server, "tools/call")) == 2


@both_versions
@pytest.mark.parametrize("status", [401, 429, 503])
async def test_a_status_arrives_with_its_body_and_retry_after(legacy, status):
    async with http_server(legacy) as server, running(http(server.url)) as upstream:
        server.intercept = on("tools/call", lambda _: Response(b"no", status, {"retry-after": "7"}, "a/b"))
        delivery = await upstream.send("echo", Attempt({}))
        assert (delivery.fault, delivery.retry_after) == (Fault.STATUS, 7)
        assert delivery.reply == HttpReply(status, "a/b", b"no")
        assert len(received(server, "tools/call")) == 1


@both_versions
async def test_of_fifty_calls_a_500_and_a_disconnect_affect_only_themselves(legacy):
    async with http_server(legacy) as server, running(http(server.url)) as upstream:
        server.intercept = on("tools/call", lambda m: m["params"]["arguments"]["n"] == 0 and Response(status_code=500))
        failed, left, *rest = [asyncio.create_task(upstream.send("hang", Attempt({"n": n}))) for n in range(50)]
        await until(lambda: len(server.calls) == 49)
        left.cancel()
        await until(lambda: server.cancelled)
        server.released.set()
        assert (await failed).reply.status == 500
        assert [delivery.fault for delivery in await asyncio.gather(*rest)] == [None] * 48


@both_versions
async def test_a_call_whose_socket_closes_ran_once_and_is_dropped(legacy):
    attempt = Attempt({})
    async with http_server(legacy) as server, running(http(server.url)) as upstream:
        sending = asyncio.create_task(upstream.send("hang", attempt))
        await until(lambda: server.calls)
        server.drop_connections()
        assert ((await sending).fault, attempt.sent) == (Fault.DROPPED, True)
        await call(upstream, "echo")
        assert [entry["name"] for entry in server.calls] == ["hang", "echo"]


async def test_a_server_that_comes_late_joins_and_one_that_leaves_keeps_its_tools(closed_port):
    listings = []
    async with running(http(f"http://127.0.0.1:{closed_port}/mcp"), lambda: listings.append(1)) as upstream:
        assert (upstream.state, upstream.tools) == ("down", None)
        assert upstream.problem == "The server refused the connection."
        async with http_server(port=closed_port):
            await until(lambda: upstream.state == "up")
        await until(lambda: upstream.state == "down")
        attempt = Attempt({})
        assert ((await upstream.send("echo", attempt)).fault, attempt.sent) == (Fault.UNREACHABLE, False)
        assert upstream.tools
        assert listings == [1]


@pytest.mark.parametrize("turns", range(2, 10))
async def test_no_call_starts_on_a_session_that_a_failed_listing_is_about_to_end(turns):
    async with http_server(legacy=True) as server, running(http(server.url)) as upstream:
        sending = asyncio.create_task(upstream.send("hang", Attempt({})))
        while not server.calls:
            await asyncio.sleep(0)
        for _ in range(turns):  # For some of these, the listing that follows the handshake is dropped too.
            await asyncio.sleep(0)
        server.drop_connections()
        await sending
        assert await call(upstream, "echo", a=1) == {"a": 1}


async def test_calls_to_a_down_server_share_a_prompt_attempt(monkeypatch):
    monkeypatch.setattr(random, "uniform", lambda *_: 1e6)  # The backoff never ends by itself.
    async with http_server() as server:
        server.intercept = lambda _: Response(status_code=503)
        async with running(http(server.url)) as upstream:
            server.intercept = None
            await asyncio.gather(*(call(upstream, "echo") for _ in range(10)))
            assert len(received(server, "server/discover")) == 2


async def test_a_call_that_is_still_connecting_was_not_sent(closed_port):
    async with running(http(f"http://127.0.0.1:{closed_port}/mcp"), wait=False) as upstream:
        async with http_server(legacy=True, port=closed_port) as server:
            await until(lambda: len(received(server, "tools/list")) == 6)
            await call(upstream, "echo")
        # With its backlog full, a listener leaves new connections pending.
        address = ("127.0.0.1", closed_port)
        with socket.create_server(address, backlog=0), socket.create_connection(address):
            attempt = Attempt({})
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(upstream.send("echo", attempt), 0.1)
            assert (attempt.sent, upstream.state) == (False, "up")


async def test_a_refusal_that_echoes_secrets_puts_none_in_the_problem_or_the_log(caplog):
    async with http_server() as server:
        server.intercept = lambda _: Response("url-secret header-secret", 401)
        async with running(http(f"{server.url}?key=url-secret", authorization="header-secret")) as upstream:
            assert upstream.problem == "The server answered with HTTP status 401."
    assert "401" in caplog.text
    assert "secret" not in caplog.text


async def test_only_configured_headers_go_out_and_no_proxy_or_cookie_is_used(monkeypatch, closed_port):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed_port}")
    async with http_server() as server:
        target = http(server.url.replace("127.0.0.1", "localhost"), Authorization="ours")
        async with running(target) as upstream:
            server.intercept = on("tools/call", lambda _: Response(status_code=500, headers={"set-cookie": "a=b"}))
            for _ in range(2):
                await upstream.send("echo", Attempt({}, {"Idempotency-Key": "k", "authorization": "theirs"}))
    headers = received(server, "tools/call")[1]
    assert (headers.getlist("authorization"), headers["idempotency-key"]) == (["ours"], "k")
    assert "cookie" not in headers


async def test_a_redirect_is_followed_within_the_origin_only():
    async with http_server() as server, http_server() as elsewhere:
        server.intercept = lambda _: RedirectResponse(elsewhere.url)
        async with running(http(server.url)) as upstream:
            problem = "The server answered with HTTP status 307, a redirect to another origin, which is not followed."
            assert (upstream.problem, elsewhere.requests) == (problem, [])
        redirects = [RedirectResponse(urlsplit(server.url).path + "/")]
        server.intercept = lambda _: redirects.pop() if redirects else None
        async with running(http(server.url)) as upstream:
            assert (await call(upstream, "record"))["version"] == "2026-07-28"


async def test_malformed_and_endless_answers_fail_only_their_own_call():
    async def endless(_):
        while True:
            yield b"x" * 1_000_000
            await asyncio.sleep(0)

    answers = [
        (lambda _: Response("<html>"), Fault.GARBLED),
        (lambda _: Response("[" * 100_000), Fault.GARBLED),
        (lambda m: result(m, {"content": 7}), Fault.GARBLED),
        (lambda m: result(m, {"content": [{"type": "text"}]}), Fault.GARBLED),
        (lambda m: result(m, {"content": [], "isError": "no"}), Fault.GARBLED),
        (lambda m: result(m, {"resultType": "input_required", "requestState": "s"}), Fault.TOOL_ERROR),
        (lambda m: result(m, {"resultType": "input_required"}), Fault.GARBLED),
        (lambda m: result(m, {"resultType": "task", "content": []}), Fault.GARBLED),
        (lambda _: result({"id": 999}, {"content": []}), Fault.GARBLED),
        (lambda _: Response(": bye\n\n", media_type="text/event-stream"), Fault.DROPPED),
        (lambda m: StreamingResponse(endless(m)), Fault.TOO_LARGE),
        (lambda m: StreamingResponse(endless(m), media_type="text/event-stream"), Fault.TOO_LARGE),
        (lambda m: result(m, {"content": [], "unknown": None}), None),
    ]
    async with http_server() as server, running(http(server.url)) as upstream:
        for respond, fault in answers:
            server.intercept = on("tools/call", respond)
            delivery = await upstream.send("echo", Attempt({}))
            assert delivery.fault is fault
    assert delivery.reply.result == {"content": [], "unknown": None}


async def test_a_bad_tool_and_an_endless_cursor_do_not_cost_the_good_tools():
    good = {"name": "good", "inputSchema": {"type": "object"}, "unknown": 1}
    page = {"tools": [{"name": "bad", "inputSchema": 3}, good, 7]}
    async with http_server() as server:
        server.intercept = on(
            "tools/list",
            lambda m: result(m, {**({"tools": [good]} if "cursor" in m["params"] else page), "nextCursor": "c"}),
        )
        async with running(http(server.url)) as upstream:
            assert upstream.tools == [good]
            assert upstream.listing_problems == [
                "The tool 'bad' was set aside: its `inputSchema` is missing or malformed.",
                "A tool with no name was set aside: it is not an object.",
                "The tool list repeats a cursor, so it may be incomplete.",
            ]


async def test_an_unannounced_change_is_found_by_the_regular_listing(timers):
    timers.hurry(60)
    async with http_server() as server:
        server.intercept = on("subscriptions/listen", lambda _: Response(status_code=405))
        async with running(http(server.url)) as upstream:
            server.tools = [tool("only", "The one that is left.")]
            await until(lambda: [entry["name"] for entry in upstream.tools] == ["only"])


@both_versions
async def test_closing_ends_a_call_in_flight(legacy):
    async with http_server(legacy) as server:
        async with running(http(server.url)) as upstream:
            sending = asyncio.create_task(upstream.send("hang", Attempt({})))
            await until(lambda: server.calls)
        assert (await sending).fault in (
            Fault.DROPPED,
            Fault.GARBLED,
        )  # A legacy server may answer as its session ends.
        await until(lambda: server.cancelled)
