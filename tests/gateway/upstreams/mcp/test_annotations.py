"""What the gateway makes of an MCP server's annotations, and of their absence."""

import mcp_types as types
import pytest

from tests.support.gateway import ALLOW_ALL
from tests.support.mcp_server import http_server
from tests.support.waiting import until

APPROVE = {"id": "careful", "decision": "require_approval", "when": '"destructive" in tool.labels'}
HINTS = {
    "drop_table": None,
    "titled": {"title": "No hints"},
    "truncate": {"idempotentHint": True},
    "purge": {"destructiveHint": True},
    "append": {"destructiveHint": False},
    "select": {"readOnlyHint": True, "openWorldHint": False},
}


@pytest.fixture
async def database(start):
    async with http_server() as server:
        server.tools = [
            types.Tool.model_validate({"name": name, "inputSchema": {"type": "object"}, "annotations": hints})
            for name, hints in HINTS.items()
        ]

        async def database(*definitions, **settings):
            upstream = {"mcp": {"url": server.url}, "prefix": "", **settings}
            gateway = await start(*definitions, upstreams={"db": upstream}, rules=[ALLOW_ALL, APPROVE])
            await until(gateway.tool_names)
            return gateway

        yield database


async def runs_unapproved(gateway):
    outcomes = {name: await gateway.outcome(name, {}) for name in HINTS}
    assert set(outcomes.values()) <= {"success", "approval_required"}
    return {name for name, outcome in outcomes.items() if outcome == "success"}


async def published(gateway):
    async with gateway.mcp() as client:
        tools = (await client.list_tools()).tools
    return {tool.name: tool.annotations.model_dump(by_alias=True, exclude_none=True) for tool in tools}


async def warnings(callgate, gateway):
    report = (await callgate("check", "--json", "-c", gateway.config)).json
    assert report["ok"]
    return [problem["message"] for problem in report["problems"]]


async def test_a_tool_is_destructive_unless_it_says_otherwise_and_check_lists_those_that_are_silent(database, callgate):
    gateway = await database()
    assert await runs_unapproved(gateway) == {"append", "select"}
    assert (await published(gateway))["drop_table"]["destructiveHint"] is True
    [warning] = await warnings(callgate, gateway)
    assert [name for name in HINTS if name in warning] == ["drop_table", "titled", "truncate"]
    assert "`effect: read`" in warning and "`destructive: false`" in warning


async def test_without_trust_every_tool_is_a_destructive_write(database, callgate):
    gateway = await database(trust_hints=False)
    assert await runs_unapproved(gateway) == set()
    shown = await published(gateway)
    for name in HINTS:
        assert shown[name] == {"readOnlyHint": False, "idempotentHint": False, "destructiveHint": True}
    assert await warnings(callgate, gateway) == []


@pytest.mark.parametrize("trust_hints", [True, False])
async def test_an_operator_has_the_last_word(database, callgate, trust_hints):
    gateway = await database(
        {"name": "drop_table", "destructive": True},
        {"name": "titled", "effect": "read"},
        {"name": "truncate", "destructive": False},
        {"name": "purge", "destructive": False},
        {"name": "append", "destructive": True},
        {"name": "select", "effect": "read"},
        trust_hints=trust_hints,
    )
    assert await runs_unapproved(gateway) == {"titled", "truncate", "purge", "select"}
    shown = await published(gateway)
    assert [shown[name]["destructiveHint"] for name in ("truncate", "purge", "append")] == [False, False, True]
    assert await warnings(callgate, gateway) == []
