"""Many requests on one connection, down to the bytes."""

import gc
import json
import re
import tracemalloc

from tests.gateway.api.test_connections import Client, legacy_call, modern_request, request
from tests.support.gateway import tool


async def read_answer(client, *, has_body=True):
    head = await client.read_through(b"\r\n\r\n")
    length = int(re.search(rb"content-length: (\d+)", head)[1])
    return int(head.split()[1]), await client.read(length) if has_body else b""


async def test_pipelined_requests_are_answered_whole_and_in_order(start):
    gateway = await start(tool("look", loop=False), tool("peek", "HEAD"))
    client = Client(gateway.url)
    with client.socket:
        for _ in range(2):
            await client.send(
                request("POST", "/v1/tools/look", {"n": 1})
                + request("HEAD", "/proxy/api/peek")
                + modern_request("tools/call", name="look", arguments={"n": 2})
                + request("POST", "/v1/tools/look", {"n": 3})
            )
            answers = [await read_answer(client, has_body=n != 1) for n in range(4)]
            assert [status for status, _ in answers] == [200] * 4
            assert [re.findall(rb"n=(\d)", body)[:1] for _, body in answers] == [[b"1"], [], [b"2"], [b"3"]]
        await client.send(request("POST", "/v1/tools/look", headers={"Connection": "close"}))
        assert json.loads((await client.read(1 << 20)).partition(b"\r\n\r\n")[2])["success"]


async def test_an_idle_connection_keeps_nothing_of_its_last_call(start):
    gateway = await start(tool("look", input_schema={"type": "object", "required": ["missing"]}))
    call, client = legacy_call(name="look", arguments={"text": "x" * (3 << 20)}), Client(gateway.url)
    tracemalloc.start()
    try:
        await client.send(call)
        await client.read_through(b"invalid_arguments")
        await gateway.status()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2 << 20
    finally:
        tracemalloc.stop()
        client.socket.close()
