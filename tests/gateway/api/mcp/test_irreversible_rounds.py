"""An irreversible tool may act and then ask for input, so only the round that brings its answers may follow."""

import mcp_types as types
import pytest

from tests.support.mcp_wire import modern

IRREVERSIBLE = {"name": "ask", "effect": "irreversible"}
ANSWERS = {"name": {"action": "accept", "content": {"name": "Ada"}}}
with_and_without_ids = pytest.mark.parametrize(
    "headers", [{}, {"X-Run-Id": "task"}, {"Idempotency-Key": "k"}, {"X-Run-Id": "task", "Idempotency-Key": "k"}]
)


async def ask(gateway, headers, **more):
    request = modern("tools/call", {"elicitation": {}}, name="ask", arguments={"rounds": 2}, **more)
    return (await gateway.http.post("/mcp", json=request["json"], headers=request["headers"] | headers)).json()[
        "result"
    ]


@with_and_without_ids
async def test_each_round_is_followed_once_and_the_call_is_not_begun_again(governing, server, headers):
    gateway = await governing(IRREVERSIBLE, settings={"loop": False})
    first = {"requestState": (await ask(gateway, headers))["requestState"], "inputResponses": ANSWERS}
    again = await ask(gateway, headers)
    assert again["_meta"]["dev.callgate/error"]["code"] == "duplicate_call"
    assert "its outcome is not known" in again["content"][0]["text"]
    second = {"requestState": (await ask(gateway, headers, **first))["requestState"], "inputResponses": ANSWERS}
    assert (await ask(gateway, headers, **first))["isError"]
    assert (await ask(gateway, headers, **second))["structuredContent"]["state"] == "round.2"
    await ask(gateway, headers, **second)
    assert len(server.calls) == 3


@with_and_without_ids
async def test_a_legacy_client_is_taken_through_its_rounds(governing, headers):
    async def give_name(context, params):
        return types.ElicitResult(**ANSWERS["name"])

    gateway = await governing(IRREVERSIBLE)
    async with gateway.mcp(mode="legacy", elicitation_callback=give_name, headers=headers) as client:
        assert (await client.call_tool("ask", {"rounds": 2})).structured_content["state"] == "round.2"
