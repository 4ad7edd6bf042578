import time
from types import SimpleNamespace

import pytest

from tests.support.gateway import tool

CALLBACK = "http://127.0.0.1/callback"  # Read from a redirect, and never opened.


@pytest.fixture(params=["embedded", pytest.param("redis", marks=pytest.mark.redis)])
def store(request):
    return {"store": request.getfixturevalue("redis_store")} if request.param == "redis" else {}


@pytest.fixture
async def service(issuer):
    async with issuer.http_upstream() as service:
        yield service


@pytest.fixture
async def serve(start, issuer, service):
    """Starts a gateway with a grant for the upstream `api`: `service`, or else an MCP server."""
    client = await issuer.register(CALLBACK)

    async def serve(grant, auth=None, *, mcp=None, upstream=None, **files):
        auth = {"grant": grant, "issuer": issuer.url, "scopes": ["read"], **client, **(auth or {})}
        place = {"mcp": {"url": mcp.url}} if mcp else {"url": service.url}
        api = {**place, "auth": {key: value for key, value in auth.items() if value is not None}, **(upstream or {})}
        tools = () if mcp else (tool("read"), tool("write", "POST"))
        running = await start(*tools, upstreams={"api": api}, jwt=issuer.jwt_settings, **files)
        running.api = api
        return running

    return serve


@pytest.fixture
def sign_in(issuer):
    """Without the gateway's pages, which have tests of their own."""

    async def sign_in(running, user):
        oauth = running.gateway.snapshots.snapshot.upstreams["api"].credentials.oauth
        page = await oauth.start_authorization(user, session_id="browser", redirect_uri=CALLBACK)
        await oauth.finish_authorization(await issuer.approve(page, user), user=user, session_id="browser")
        return oauth

    return sign_in


@pytest.fixture
def age_tokens(monkeypatch):
    """Moves the SDK's clock to so many seconds before the end of a token's life."""

    def age(answer, seconds_left):
        ahead = answer["expires_in"] - seconds_left
        monkeypatch.setattr("mcp.client.oauth._models.time", SimpleNamespace(time=lambda: time.time() + ahead))

    return age
