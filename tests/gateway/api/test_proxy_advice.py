"""What the reverse proxy tells a caller whose request fits no route."""

from tests.support.gateway import ALLOW_ALL, bearer
from tests.support.openapi import document, operation, start_with

__all__ = ["start_with"]

PATHS = {"/things/": {"get": operation()}, "/secrets/": {"get": operation(id="secrets")}}
NO_SECRETS = {"id": "no", "decision": "deny", "agents": ["*"], "tools": ["secrets"]}


async def next_step(gateway, path):
    return (await gateway.http.get(f"/proxy/{path}", headers=bearer("alice"))).json()["error"]["next_step"]


async def test_a_near_route_is_suggested_only_if_it_is_permitted(start_with):
    gateway = await start_with(document(PATHS), rules=[ALLOW_ALL, NO_SECRETS])
    for path in ("api/things", "apis/things/", "apis/things"):
        assert "Did you mean GET /proxy/api/things/?" in await next_step(gateway, path)
    for path in ("api/secrets", "apis/secrets/", "api/"):
        assert "Did you mean" not in await next_step(gateway, path)


async def test_an_undeclared_query_parameter_names_its_remedy(start_with):
    gateway = await start_with(document(PATHS))
    assert "declare it in the OpenAPI document" in await next_step(gateway, "api/things/?cursor=abc")
