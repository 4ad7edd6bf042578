"""Clients that are slow to send or to read. They are bare sockets, since a client library would read for them."""

import asyncio
import json
import socket
import sys
import tracemalloc
from contextlib import ExitStack, suppress

import pytest
from aiohttp import web

from tests.support.gateway import KEYS, tool
from tests.support.http_service import HANG
from tests.support.mcp_wire import modern
from tests.support.waiting import until

ANSWER_BYTES = 6 << 20  # More than a kernel takes off the gateway's hands.
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: gate\r\n\r\n"
LEGACY = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25"}

# Reports progress before its long result, so that the gateway answers with an event stream.
MCP_SERVER = f"""
import json, sys
say = lambda **message: print(json.dumps(dict(jsonrpc="2.0", **message)), flush=True)
info = dict(name="", version="")
results = {{
    "initialize": dict(protocolVersion="2025-11-25", capabilities=dict(tools=dict()), serverInfo=info),
    "tools/list": dict(tools=[dict(name="big", inputSchema=dict(type="object"), annotations=dict(readOnlyHint=True))]),
    "tools/call": dict(content=[dict(type="text", text="x" * {ANSWER_BYTES})]),
}}
for request in map(json.loads, sys.stdin):
    if request["method"] == "tools/call":
        token = request["params"]["_meta"]["progressToken"]
        say(method="notifications/progress", params=dict(progressToken=token, progress=1))
    if result := results.get(request["method"]):
        say(id=request["id"], result=result)
    elif "id" in request:
        say(id=request["id"], error=dict(code=-32601, message="no"))
"""


def request(method, path, body=None, headers=None):
    body = b"" if body is None else json.dumps(body).encode()
    fields = {"Host": "127.0.0.1", "Authorization": f"Bearer {KEYS['alice']}", "Content-Type": "application/json"}
    fields |= {"Content-Length": len(body), **(headers or {})}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return "\r\n".join(lines).encode() + body


def legacy_call(**params):
    return request("POST", "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}, LEGACY)


def modern_request(method, **params):
    message = modern(method, **params)
    return request("POST", "/mcp", message["json"], message["headers"])


class Client:
    def __init__(self, url):
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        self.socket.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        self.socket.setblocking(False)

    async def send(self, data):
        with suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(self.socket, data)

    async def read(self, count):
        """Fewer only if the connection ends."""
        data = bytearray()
        with suppress(ConnectionError):
            while len(data) < count and (more := await self._receive(count - len(data))):
                data += more
        return bytes(data)

    async def read_through(self, end):
        data = b""
        while not data.endswith(end):
            data += (more := await self.read(1))
            assert more, data
        return data

    async def _receive(self, count):
        return await asyncio.wait_for(asyncio.get_running_loop().sock_recv(self.socket, count), 20)

    @property
    def connected(self):
        """Without reading. The first byte of TCP_INFO is the state, and 1 is ESTABLISHED."""
        return self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\1"


pytestmark = pytest.mark.skipif(not hasattr(socket, "TCP_INFO"), reason="seeing a connection's state needs TCP_INFO")


@pytest.fixture
async def gateway(start, api):
    text = b"x" * ANSWER_BYTES
    api.always("/big", lambda _: web.Response(body=text, content_type="text/plain"))
    api.always("/slow", HANG)
    return await start(
        tool("big", loop=False),
        tool("slow", timeout="1h"),
        upstreams={"m": {"mcp": {"command": [sys.executable, "-c", MCP_SERVER]}}},
    )


@pytest.fixture
def connect(gateway):
    async def connect(data=b""):
        stack.enter_context((client := Client(gateway.url)).socket)
        await client.send(data)
        return client

    with ExitStack() as stack:
        yield connect


async def seconds_until_dropped(clock, clients, each_step=None, *, step=4, most=120):
    """The clock moves a step, then stands until the gateway has had time to look."""
    began, dropped = clock.time, {}
    while len(dropped) < len(clients) and clock.time - began < most:
        clock.advance(step)
        await asyncio.sleep(0.12)
        dropped = {name: clock.time - began for name, client in clients.items() if not client.connected} | dropped
        if each_step:
            await each_step()
    return dropped


async def answering(connect, data):
    client = await connect(data)
    assert await client.read(12) == b"HTTP/1.1 200"
    return client


async def test_a_client_that_does_not_finish_its_headers_is_dropped(connect, clock):
    clients = {
        "silent": await connect(),
        "half a line": await connect(b"POST /v1/to"),
        "half a header": await connect(b"GET /console HTTP/1.1\r\nHost: ga"),
        "on its second request": await answering(connect, HEALTH),
        "dripping": await connect(b"POST /mcp HTTP/1.1\r\n"),
    }
    await clients["on its second request"].send(HEALTH[:-2])
    dropped = await seconds_until_dropped(clock, clients, lambda: clients["dripping"].send(b"More: yes\r\n"), most=40)
    assert dropped.keys() == clients.keys()
    assert min(dropped.values()) >= 10


async def test_a_client_that_drips_what_no_route_reads_is_dropped(connect, clock):
    clients = {
        "blank lines": await answering(connect, HEALTH),
        "a refused body": await connect(request("POST", "/v1/tools/big", headers={"Content-Length": 10**9})),
    }
    assert await clients["a refused body"].read(12) == b"HTTP/1.1 413"

    async def drip():
        for client in clients.values():
            await client.send(b"\r\n")

    await drip()
    dropped = await seconds_until_dropped(clock, clients, drip, step=20, most=200)
    assert dropped.keys() == clients.keys()
    assert min(dropped.values()) >= 75


@pytest.mark.parametrize(
    "opening",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nLong: ",
        b"POST /mcp HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: ",
    ],
)
async def test_a_header_without_end_is_refused_at_once(connect, opening):
    client = await connect(opening + b"x" * (6 << 20))
    await until(lambda: not client.connected, 5)


async def test_long_headers_and_many_chunks_are_served(gateway, api):
    async def chunks():
        yield b"{"
        for _ in range(30):
            yield b" " * 100_000
        yield b"}"

    headers = {"Authorization": f"Bearer {KEYS['alice']}", "Cookie": "x" * 60_000}
    api.always("/big", {})
    for _ in range(3):
        assert (await gateway.http.post("/v1/tools/big", content=chunks(), headers=headers)).status_code == 200


async def test_a_client_that_does_not_read_is_dropped_and_its_answer_freed(connect, clock):
    requests = {
        "http": request("POST", "/v1/tools/big"),
        "closing": request("POST", "/v1/tools/big", headers={"Connection": "close"}),
        "proxy": request("GET", "/proxy/api/big"),
        "mcp": modern_request("tools/call", name="big"),
        "mcp stream": legacy_call(name="m_big", _meta={"progressToken": 1}),
        "console, pipelined": request("GET", "/console/static/console.css") * 800,
        "dripping": request("POST", "/v1/tools/big"),
    }
    tracemalloc.start()
    try:
        clients = {name: await answering(connect, data) for name, data in requests.items()}
        assert b"notifications/progress" in await clients["mcp stream"].read_through(b"xxxx")
        assert tracemalloc.get_traced_memory()[0] > 5 * ANSWER_BYTES
        dropped = await seconds_until_dropped(clock, clients, lambda: clients["dripping"].read(20_000), step=10)
        assert dropped.keys() == clients.keys()
        assert min(dropped.values()) >= 30
        await until(lambda: tracemalloc.get_traced_memory()[0] < ANSWER_BYTES, 5)
    finally:
        tracemalloc.stop()


async def test_a_slow_reader_a_long_call_an_idle_stream_and_an_idle_connection_are_kept(connect, clock, api):
    clients = {
        "reader": await answering(connect, request("GET", "/proxy/api/big", headers={"Connection": "close"})),
        "call": await connect(request("POST", "/v1/tools/slow")),
        "stream": await answering(
            connect, modern_request("subscriptions/listen", notifications={"toolsListChanged": True})
        ),
        "idle": await answering(connect, HEALTH),
    }
    await clients["reader"].read_through(b"\r\n\r\n")
    taken = bytearray()

    async def read_slowly():
        taken.extend(await clients["reader"].read(400_000))

    # The silent one shows that the gateway was looking.
    dropped = await seconds_until_dropped(clock, {**clients, "silent": await connect()}, read_slowly, step=20, most=200)
    assert dropped.keys() == {"silent"}
    assert len(taken + await clients["reader"].read(ANSWER_BYTES)) == ANSWER_BYTES
    api.release()
    assert await clients["call"].read(12) == b"HTTP/1.1 200"
