import pytest

from tests.support.mcp_server import http_server


@pytest.fixture
async def server():
    async with http_server() as fixture:
        yield fixture


@pytest.fixture
async def governing(server, start):
    """Starts a gateway with `server` as an upstream whose tools keep their names."""

    async def governing(*tools, settings=None, **files):
        upstream = {"mcp": {"url": server.url}, "prefix": "", **(settings or {})}
        return await start(*tools, upstreams={"fx": upstream}, **files)

    return governing
