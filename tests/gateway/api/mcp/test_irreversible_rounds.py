"""An irreversible tool may act and then ask for input, so only the round that brings its answers may follow."""

import mcp_types as types
import pytest

from tests.support.gateway import ALLOW_ALL
from tests.support.mcp_wire import modern

IRREVERSIBLE = {"name": "ask", "effect": "irreversible"}
HOLD = {"id": "hold", "decision": "require_approval", "tools": ["ask"]}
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


async def approve(gateway, refused):
    approval_id = refused["_meta"]["dev.callgate/error"]["approval_id"]
    (await gateway.admin("POST", f"/approvals/{approval_id}/approve", {})).raise_for_status()


async def test_one_approval_covers_all_rounds_of_one_call_and_no_other(governing, server):
    gateway = await governing(IRREVERSIBLE, settings={"loop": False}, rules=[ALLOW_ALL, HOLD])
    run = {"X-Run-Id": "task"}

    for _ in ("the call", "its repeat"):
        await approve(gateway, await ask(gateway, run))
        result = await ask(gateway, run)
        for _ in range(2):
            result = await ask(gateway, run, requestState=result["requestState"], inputResponses=ANSWERS)
        assert result["structuredContent"]["state"] == "round.2"
    assert len(server.calls) == 6


async def test_an_approval_does_not_begin_a_second_call_while_the_first_is_asking(governing, server):
    gateway = await governing(IRREVERSIBLE, settings={"loop": False}, rules=[ALLOW_ALL, HOLD])
    await approve(gateway, await ask(gateway, {"Idempotency-Key": "first"}))

    assert "requestState" in await ask(gateway, {"Idempotency-Key": "first"})
    second = await ask(gateway, {"Idempotency-Key": "second"})

    assert second["_meta"]["dev.callgate/error"]["code"] == "approval_required" and len(server.calls) == 1
