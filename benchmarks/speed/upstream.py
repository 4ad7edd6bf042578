"""The upstream of every contender: an HTTP service and a Streamable HTTP MCP server, as one raw asyncio protocol.

python -m benchmarks.speed.upstream PORT
"""

import asyncio
import sys
from functools import cache
from typing import Any

import httptools
import msgspec
import uvloop

from benchmarks.speed.service import MCP_REVISION, PROGRESS, SCHEMA, Json, answer, progress_notification, rows

_TOOL = {"name": "lookup", "description": "Stock.", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}
_RESULTS: dict[str, Json] = {
    "server/discover": {"supportedVersions": [MCP_REVISION], "capabilities": {"tools": {}}, **_UNCACHED},
    "tools/list": {"tools": [_TOOL], **_UNCACHED},
}
_HEAD = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
OK, NOT_FOUND = b"200 OK", b"404 Not Found"


def respond(url: str, body: bytes) -> tuple[bytes, Any]:
    path, _, query = url.partition("?")
    if path.startswith("/items/"):
        found = answer(dict(pair.split("=") for pair in query.split("&")) | {"item": path.removeprefix("/items/")})
        if "rows" in found:
            found["rows"] = _encoded_rows(len(found["rows"]))
        return OK, found
    if path == "/orders":
        return OK, answer(msgspec.json.decode(body))
    if path == "/broken":
        return b"500 Internal Server Error", {}
    if path.endswith("/mcp") and body:
        return _respond_as_mcp(msgspec.json.decode(body))
    return NOT_FOUND, {}


@cache
def _encoded_rows(count: int) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(rows(count)))


def _respond_as_mcp(request: Json) -> tuple[bytes, Json]:
    reply = {"jsonrpc": "2.0", "id": request.get("id")}
    if request["method"] == "tools/call":
        found = answer(request["params"]["arguments"])
        text = msgspec.json.encode(found).decode()
        result = {"content": [{"type": "text", "text": text}], "structuredContent": found}
    elif request["method"] in _RESULTS:
        result = _RESULTS[request["method"]]
    else:
        return NOT_FOUND, reply | {"error": {"code": -32601, "message": "Method not found"}}
    return OK, reply | {"result": result | {"resultType": "complete"}}


def _progress(url: bytes, body: bytes) -> list[Json]:
    if url != b"/progress/mcp" or not body:
        return []
    match msgspec.json.decode(body):
        case {"method": "tools/call", "params": {"_meta": {"progressToken": token}}}:
            return [progress_notification(token, report) for report in PROGRESS]
    return []


class Connection(asyncio.Protocol):
    respond = staticmethod(respond)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._parser = httptools.HttpRequestParser(self)
        self._url = self._body = b""

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        status, reply = self.respond(self._url.decode(), self._body)
        reports = _progress(self._url, self._body)
        self._url = self._body = b""
        if reports:
            self._stream([*reports, reply])
        else:
            body = msgspec.json.encode(reply)
            self._transport.writelines((_HEAD % (status, len(body)), body))

    def _stream(self, messages: list[Json]) -> None:
        self._transport.write(_STREAM_HEAD)
        for message in messages:
            event = b"event: message\ndata: %b\n\n" % msgspec.json.encode(message)
            self._transport.write(b"%x\r\n%b\r\n" % (len(event), event))
        self._transport.write(b"0\r\n\r\n")


async def main(port: int, connection: type[Connection] = Connection) -> None:
    server = await asyncio.get_running_loop().create_server(connection, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
