"""Large lists and results, to the Python SDK with its defaults, under which an event may have 1 MiB."""

import asyncio
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.gateway import NO_TLS, bearer, tool
from tests.support.mcp_wire import legacy
from tests.support.odd_tools import large_upstream

LARGE = 2_000_000


@asynccontextmanager
async def default_client(gateway, mode, **options):
    async with (
        httpx2.AsyncClient(headers=bearer("alice"), timeout=60, verify=NO_TLS, **options) as http,
        Client(streamable_http_client(f"{gateway.url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


@pytest.mark.parametrize("count", [560, 5000])
async def test_every_tool_is_on_the_first_page(start, api, count):
    gateway = await start(upstreams=large_upstream(api, count))
    for mode in ("legacy", "auto"):
        async with default_client(gateway, mode) as client:
            page = await client.list_tools()
        assert (len(page.tools), page.next_cursor) == (count, None)


async def test_a_large_result_arrives_after_the_headers_have_gone(start, api):
    headers_seen = asyncio.Event()

    async def slowly(_):
        await headers_seen.wait()
        return {"text": "x" * LARGE}

    async def on_response(response):
        if b"tools/call" in response.request.content:
            headers_seen.set()

    api.always("/export", slowly)
    gateway = await start(tool("export"))
    async with default_client(gateway, "legacy", event_hooks={"response": [on_response]}) as client:
        assert len((await client.call_tool("export")).structured_content["text"]) == LARGE


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_a_large_result_arrives_when_progress_was_asked_for_and_none_came(governing, mode):
    async def on_progress(*_):
        pass

    async with default_client(await governing(), mode) as client:
        result = await client.call_tool("big", {"size": LARGE}, progress_callback=on_progress)
    assert len(result.content[0].text) == LARGE


async def test_the_oldest_revision_gets_plain_json_too(start):
    gateway = await start(tool("look"))
    for method, key in (("tools/list", "tools"), ("tools/call", "content")):
        request = legacy(None, id=1, method=method, params={"name": "look"})
        del request["headers"]["mcp-protocol-version"]
        assert (await gateway.http.post("/mcp", **request)).json()["result"][key]
