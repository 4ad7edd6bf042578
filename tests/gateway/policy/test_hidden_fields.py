"""A rule that reads an object's fields is not passed by a body of another media type."""

import pytest

from tests.gateway.upstreams.test_openapi_requests import JSON_PATCH, KUBERNETES, MERGE, deny, proxy
from tests.support.gateway import ALLOW_ALL
from tests.support.openapi import STRING, body, document, operation, record, start_with

__all__ = ["start_with"]

STEPS = [{"op": "add", "path": "/spec", "value": 1}]


@pytest.mark.parametrize(
    "rules",
    [
        [ALLOW_ALL, deny(tools=["op"], when='"spec" in args.body')],
        [ALLOW_ALL, deny(tools=["op"], when="has(args.body.spec)")],
        [ALLOW_ALL | {"when": '!("spec" in args.body)'}],
    ],
)
async def test_a_json_patch_is_refused_where_a_rule_reads_the_object(start_with, api, rules):
    gateway = await start_with(KUBERNETES, rules=rules)
    assert await gateway.outcome("op", {"body": STEPS}) == "denied"
    assert await proxy(gateway, "PATCH", "/pod", STEPS, JSON_PATCH) == "denied"
    assert await gateway.outcome("op", {"body": {"spec": 1}}) == "denied"
    assert await gateway.outcome("op", {"body": {"other": 1}}) == "success"
    assert len(api.received) == 1


@pytest.mark.parametrize("first", [f'args.content_type == "{MERGE}"', 'agent.name == "other"'])
async def test_a_rule_that_is_about_something_else_lets_it_go(start_with, first):
    rule = deny(tools=["op"], when=f"{first} && has(args.body.spec)")
    gateway = await start_with(KUBERNETES, rules=[ALLOW_ALL, rule])
    assert await gateway.outcome("op", {"body": STEPS}) == "success"


async def test_text_does_not_carry_a_field_past_its_rule(start_with):
    content = body(record(role=STRING, name=STRING))["content"] | body(STRING, "text/plain")["content"]
    paths = {"/x": {"post": operation(body={"required": True, "content": content})}}
    gateway = await start_with(document(paths), rules=[ALLOW_ALL, deny(tools=["op"], when="has(args.role)")])
    assert await gateway.outcome("op", {"body": '{"role": "admin"}'}) == "denied"
    assert await gateway.outcome("op", {"name": "a"}) == "success"
