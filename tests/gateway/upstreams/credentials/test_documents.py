"""A service that guards its own OpenAPI document."""

import pytest
from aiohttp import web

from tests.support.openapi import document, operation
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def start_for(start, issuer, url, host):
    host.always("/api.json", lambda _: web.json_response(document({"/x": {"get": operation()}})))
    auth = {"grant": "client_credentials", "issuer": issuer.url, "scopes": ["read"], **await issuer.register()}
    api = {"url": url, "auth": auth, "openapi": f"{host.url}/api.json", "openapi_refresh": 0.1, "prefix": ""}
    return await start(upstreams={"api": api})


async def test_the_gateways_own_token_fetches_it_and_is_renewed(start, issuer, service):
    gateway = await start_for(start, issuer, service.url, service)
    await gateway.until_listed("op")
    await issuer.expire(first := service.guard.accepted[0]["token"])
    await until(lambda: service.guard.accepted[-1]["token"] != first)


async def test_no_token_goes_to_another_origin(start, issuer, service, api):
    await start_for(start, issuer, api.url, service)
    await until(lambda: len(service.guard.rejected) > 1)
    assert (set(service.guard.rejected), service.guard.accepted) == ({""}, [])
