"""The Python SDK's own HTTP+SSE transport and event store, behind a running gateway."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http import EventMessage, EventStore
from starlette.responses import Response

from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES
from tests.support.untidy_server import join
from tests.support.waiting import until


@asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None, access_log=False, interface="asgi3"))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", server
        finally:
            drop_connections(server)
            server.should_exit = True
            await task


def drop_connections(server):
    for connection in list(server.server_state.connections):
        connection.transport.abort()


async def test_an_http_sse_server_is_called_and_a_lost_stream_runs_nothing_twice(start):
    sdk, hung, reports = MCPServer("old"), [], []

    @sdk.tool(structured_output=False)
    async def repeat(word: str, times: int, ctx: Context):
        await ctx.report_progress(1, 2)
        return word * times

    @sdk.tool()
    async def hang():
        hung.append(1)
        await asyncio.Event().wait()

    async def on_progress(*report):
        reports.append(report)

    async def repeated(word, times=2):
        return (await gateway.call("repeat", {"word": word, "times": times}))["result"][0]["text"]

    async with serving(sdk.sse_app()) as (url, server):
        gateway = await join(start, url=f"{url}/sse")
        await gateway.until_listed("repeat")
        assert await asyncio.gather(*map(repeated, "abcdefgh")) == [word * 2 for word in "abcdefgh"]
        async with gateway.mcp() as client:
            await client.call_tool("repeat", {"word": "p", "times": 1}, progress_callback=on_progress)
            await until(lambda: reports == [(1, 2, None)])
        hanging = asyncio.create_task(gateway.error("hang"))
        await until(lambda: hung)
        assert "over 16 MiB" in (await gateway.error("repeat", {"word": "x", "times": MAX_RESULT_BYTES}))["message"]
        assert (await repeated("y"), hanging.done()) == ("yy", False)
        drop_connections(server)
        assert ((await hanging)["executed"], await repeated("z"), hung) == ("unknown", "zz", [1])
        await gateway.stop()


class Store(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        stream_id = self.events[int(last_event_id) - 1][0]
        for number, (stream, message) in enumerate(self.events, 1):
            if number > int(last_event_id) and stream == stream_id and message:
                await send_callback(EventMessage(message, str(number)))
        return stream_id


async def test_a_call_whose_stream_the_server_closes_is_resumed_and_runs_once(start):
    sdk, store, runs = MCPServer("polling"), Store(), []

    @sdk.tool(structured_output=False)
    async def work(ctx: Context):
        runs.append(1)
        await ctx.close_sse_stream()
        return "Done."

    app, resumed = sdk.streamable_http_app(event_store=store, retry_interval=10), []

    async def legacy_only(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if b"last-event-id" in headers:
            resumed.append(1)
            await until(lambda: "Done." in str(store.events))  # The SDK can lose an event that comes during a replay.
        await (Response(status_code=400) if b"mcp-method" in headers else app)(scope, receive, send)

    async with serving(legacy_only) as (url, _):
        gateway = await join(start, url=f"{url}/mcp/")  # Which it redirects.
        await gateway.until_listed("work")
        assert ((await gateway.call("work"))["result"][0]["text"], runs, resumed) == ("Done.", [1], [1])
        await gateway.stop()
