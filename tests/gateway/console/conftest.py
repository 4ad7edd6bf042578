from contextlib import AsyncExitStack

import httpx
import pytest

from tests.support.gateway import ALLOW_ALL, KEYS, NO_TLS, tool

HOLD = {"id": "hold", "decision": "require_approval", "tools": ["pay"], "message": "Money leaves."}


@pytest.fixture
async def gateway(start):
    pauses = [{"id": "stuck", "agents": ["alice"], "loops": 2}]
    return await start(tool("read"), tool("pay", "POST"), rules=[ALLOW_ALL, HOLD], policy={"pauses": pauses})


@pytest.fixture
async def visitor():
    """Gives a client with its own cookies, signed in as `who` if that is given."""
    async with AsyncExitStack() as stack:

        async def visitor(gateway, who=None):
            client = httpx.AsyncClient(base_url=gateway.url, verify=NO_TLS, trust_env=False, timeout=30)
            web = await stack.enter_async_context(client)
            if who:
                assert (await web.post("/console/sign-in", data={"key": KEYS.get(who, who)})).status_code == 303
            return web

        yield visitor
