"""A real MCP server on the official SDK, for tests.

    python mcp_server.py [--legacy]             serves stdio
    python mcp_server.py [--legacy] --port 0    serves HTTP on loopback, and prints its URL

`--legacy` refuses the modern probe, which over HTTP leads to a stateful session. In a test, use `stdio_command()`,
`http_process()`, or `http_server()`, which runs in the test's own event loop and so starts at once.
"""

import argparse
import asyncio
import json
import math
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, nullcontext

import anyio
import mcp_types as types
import uvicorn
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.responses import Response

MIXED_RESULT = {
    "content": [{"type": "text", "text": "A dot."}, {"type": "image", "data": "R0lGODlh", "mimeType": "image/gif"}],
    "structuredContent": {"width": 1, "caption": None, "serial": 123456789012345678901234567890},
    "_meta": {"com.example/source": "fixture"},
    "isError": False,
}
STUBBORN_PROGRAM = (
    "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(60)"
)


def tool(name, /, description, output_schema=None, **properties):
    schema = {"type": "object", "properties": properties}
    return types.Tool(name=name, description=description, input_schema=schema, output_schema=output_schema)


TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
TOTAL = {"type": "object", "properties": {"total": INTEGER}, "required": ["total"]}
TOOLS = [
    tool("echo", "Return the arguments, as JSON text and as structured content.", text=TEXT),
    tool("mixed", "Return text, an image, structured content and _meta."),
    tool("fail", "Return isError, although there is an output schema.", TOTAL),
    tool("rpc_error", "Answer with a JSON-RPC error.", code=INTEGER),
    tool("big", "Return a text of `size` bytes.", size=INTEGER),
    tool("hang", "Wait until cancelled, or until `release` is called."),
    tool("release", "Let every `hang` return."),
    tool("exit", "End the process in mid-call."),
    tool("progress", "Report progress `steps` times.", steps=INTEGER),
    tool("record", "Return the calls and cancellations received, the process id and the protocol version."),
    tool("add_tool", "Add a tool that echoes, and announce it.", name=TEXT),
    tool("regional", "Echo an argument that is mirrored in a header.", region={**TEXT, "x-mcp-header": "Region"}),
    tool("environment", "Return the process's environment."),
    tool("log", "Write to standard error.", text=TEXT),
    tool("ask", "Ask `rounds` times for a name, then return the answers and the state.", rounds=INTEGER, mode=TEXT),
    tool("narrate", "Report `text` as progress, and log it at the levels debug and error.", text=TEXT),
    tool("spawn_stubborn", "Start a process that ignores SIGTERM, and return its id."),
]
PAGE_SIZE = math.ceil(len(TOOLS) / 3)  # Tests count on three pages.


def text_result(text, **fields):
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], **fields)


def json_result(value):
    return text_result(json.dumps(value), structured_content=value)


async def log_message(ctx, level, data):
    params = types.LoggingMessageNotificationParams(level=level, data=data)
    await ctx.session.send_notification(types.LoggingMessageNotification(params=params), ctx.request_id)


def ask(params):
    asked = int(params.get("requestState", "round.0").removeprefix("round."))
    if asked >= params["arguments"].get("rounds", 1):
        return json_result({"answers": params.get("inputResponses"), "state": params.get("requestState")})
    question = {"message": "Your name?", "requestedSchema": {"type": "object", "properties": {"name": TEXT}}}
    if params["arguments"].get("mode") == "url":
        question = {"message": "Sign in.", "mode": "url", "url": "https://example.com/sign-in"}
    requests = {"name": {"method": "elicitation/create", "params": question}}
    return {"resultType": "input_required", "inputRequests": requests, "requestState": f"round.{asked + 1}"}


class Fixture:
    def __init__(self, legacy=False):
        self.legacy = legacy
        self.page_size = PAGE_SIZE
        self.url = None
        self.tools = list(TOOLS)
        self.calls = []  # {"name", "arguments"} of each call but `record`
        self.cancelled = []  # tool names
        self.requests = []  # (headers, JSON-RPC message) of each POST
        self.intercept = None  # message -> a Starlette response to send in place of the server's, or None
        self.connections = set()
        self.released = asyncio.Event()
        self.bus = InMemorySubscriptionBus()
        self.server = Server(
            "fixture",
            version="1.0",
            on_list_tools=self.list_tools,
            on_call_tool=self.call_tool,
            on_subscriptions_listen=ListenHandler(self.bus),
            get_tool_input_schema=lambda name: next((t.input_schema for t in self.tools if t.name == name), None),
        )

    def drop_connections(self):
        for connection in list(self.connections):
            connection.transport.abort()

    async def list_tools(self, ctx, params):
        start = int(params.cursor) if params and params.cursor else 0
        end = start + self.page_size
        cursor = str(end) if end < len(self.tools) else None
        return types.ListToolsResult(tools=self.tools[start:end], next_cursor=cursor)

    async def call_tool(self, ctx, params):
        if all(known.name != params.name for known in self.tools):
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {params.name}")
        if params.name != "record":
            self.calls.append({"name": params.name, "arguments": params.arguments})
        try:
            if params.name == "ask":
                return ask(ctx.params)
            return await self.run_tool(ctx, params.name, params.arguments or {})
        except asyncio.CancelledError:
            self.cancelled.append(params.name)
            raise

    async def run_tool(self, ctx, name, arguments):
        match name:
            case "mixed":
                return types.CallToolResult.model_validate(MIXED_RESULT)
            case "fail":
                return text_result("No such order.", is_error=True)
            case "rpc_error":
                raise MCPError(arguments["code"], arguments.get("text", "The fixture objects."))
            case "big":
                return text_result("x" * arguments["size"])
            case "hang":
                await self.released.wait()
            case "release":
                self.released.set()
            case "exit":
                os._exit(3)
            case "progress":
                steps = arguments.get("steps", 3)
                for step in range(1, steps + 1):
                    await ctx.session.report_progress(step, steps, f"step {step}")
            case "narrate":
                await ctx.session.report_progress(1, None, arguments["text"])
                for level in ("debug", "error"):
                    await log_message(ctx, level, {"said": arguments["text"]})
            case "record":
                seen = {"calls": self.calls, "cancelled": self.cancelled}
                return json_result({**seen, "pid": os.getpid(), "version": ctx.protocol_version})
            case "add_tool":
                self.tools.append(tool(arguments["name"], "Added later."))
                await self.bus.publish(ToolsListChanged())
                if ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
                    await ctx.session.send_tool_list_changed()
            case "environment":
                return json_result(dict(os.environ))
            case "log":
                print(arguments["text"], file=sys.stderr, flush=True)
            case "spawn_stubborn":
                child = subprocess.Popen([sys.executable, "-Sc", STUBBORN_PROGRAM], stdout=subprocess.PIPE)
                child.stdout.readline()
                return json_result({"pid": child.pid})
        return json_result(arguments)

    async def serve_stdio(self):
        options = self.server.create_initialization_options(NotificationOptions(tools_changed=True))
        async with stdio_server() as (read, write):
            if self.legacy:
                await serve_loop(self.server, read, write, lifespan_state={}, init_options=options)
            else:
                await self.server.run(read, write, options)

    async def serve_request(self, manager, scope, receive, send):
        if scope["method"] != "POST":
            return await manager.handle_request(scope, receive, send)
        request = Request(scope, receive)
        message = await request.json()
        self.requests.append((request.headers, message))
        if self.legacy and message.get("method") == "server/discover":
            return await Response("Missing session ID", 400)(scope, receive, send)
        if self.intercept and (response := self.intercept(message)):
            return await response(scope, receive, send)
        unread = [{"type": "http.request", "body": await request.body()}]

        async def replay():
            return unread.pop() if unread else await receive()

        return await manager.handle_request(scope, replay, send)


@asynccontextmanager
async def http_server(legacy=False, port=0, kind=Fixture):
    """Yield a `Fixture` that serves at its `url`. Do not call its `exit` tool: the process is the test's own."""
    fixture = kind(legacy)
    manager = StreamableHTTPSessionManager(fixture.server)
    ready, done = asyncio.Event(), asyncio.Event()

    async def app(scope, receive, send):
        await fixture.serve_request(manager, scope, receive, send)

    async def serve(listener):
        config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False)
        server = uvicorn.Server(config)
        server.capture_signals, server.main_loop = nullcontext, lambda: run_until_done(server)
        async with manager.run():
            await server.serve([listener])

    async def run_until_done(server):
        fixture.connections = server.server_state.connections
        ready.set()
        await done.wait()
        fixture.drop_connections()
        server.force_exit = True

    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        fixture.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        serving = asyncio.create_task(serve(listener))
        try:
            await ready.wait()
            yield fixture
        finally:
            done.set()
            await serving


def stdio_command(legacy=False):
    return (sys.executable, __file__, *(["--legacy"] if legacy else []))


@contextmanager
def http_process(legacy=False, port=0):
    """Yield the URL of a server in a process of its own."""
    with subprocess.Popen([*stdio_command(legacy), "--port", str(port)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--legacy", action="store_true")
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    if options.port is None:
        await Fixture(options.legacy).serve_stdio()
        return
    async with http_server(options.legacy, options.port) as fixture:
        print(fixture.url, flush=True)
        await anyio.sleep_forever()


if __name__ == "__main__":
    anyio.run(main)
