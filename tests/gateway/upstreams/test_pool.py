"""What aiohttp's session would have seen to, against a server that writes its own bytes."""

import asyncio
import gzip

from tests.support.gateway import tool

ZIPPED = gzip.compress(b'{"n": 1}')
OK = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
REPLIES = {
    b"/zipped": OK + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(ZIPPED), ZIPPED),
    b"/head": OK + b"Content-Length: 99\r\n\r\n",
    b"/hinted": b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK + b"Content-Length: 1\r\n\r\n2",
    b"/nothing": b"HTTP/1.1 204 No Content\r\n\r\n",
    b"/unframed": OK + b"Connection: close\r\n\r\n3",
}


async def test_every_kind_of_reply_is_read_on_one_connection(start):
    connections, heads = [], []

    async def serve(reader, writer):
        connections.append(writer)
        while not writer.is_closing():
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(reply := REPLIES[heads[-1].split()[1]])
            if b"close" in reply:
                writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://ann:p%40ss-0123456789@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        names = [path[1:].decode() for path in REPLIES]
        tools = [tool(name, "HEAD" if name == "head" else "GET") for name in names]
        gateway = await start(*tools, upstreams={"api": {"url": url}})
        assert [(await gateway.call(name))["result"] for name in names] == [{"n": 1}, None, 2, None, 3]
    assert len(connections) == 1
    assert all(b"Authorization: Basic YW5uOnBAc3MtMDEyMzQ1Njc4OQ==" in head for head in heads)
