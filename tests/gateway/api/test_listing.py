import pytest

from tests.support.gateway import bearer, schema, tool

TOOLS = [
    tool("list_orders", description="Orders, with their refunds."),
    tool("refund", "POST", input_schema=schema(["n"], n={"type": "integer"}, why={"enum": ["late"]})),
    tool("refund_everything", "POST", description="Refund, refund, refund."),
]
RULES = [{"id": "some", "decision": "allow", "agents": ["*"], "tools": ["list_orders", "refund"]}]


async def listed(gateway, **params):
    return await gateway.http.get("/v1/tools", params=params, headers=bearer("alice"))


async def names(gateway, **params):
    return [entry.get("function", entry)["name"] for entry in (await listed(gateway, **params)).json()["tools"]]


async def test_every_format_and_search_holds_only_what_the_agent_may_call(start):
    gateway = await start(*TOOLS, rules=RULES)

    for format in ("openai", "openai-strict", "anthropic", "gemini"):
        assert await names(gateway, format=format) == ["list_orders", "refund"]
        assert await names(gateway, format=format, q="refunds") == ["refund", "list_orders"]
    assert await names(gateway, q="refund_everything", limit=1) == ["refund"]
    assert await names(gateway, q="weather") == []
    assert await names(gateway, q=" ", limit=1) == ["list_orders"]


async def test_the_list_is_not_cut_to_a_providers_tool_count(start):
    gateway = await start(*(tool(f"tool_{n}") for n in range(150)))

    assert len(await names(gateway, format="openai")) == len(await names(gateway, q="tool")) == 150


async def test_a_strict_models_nulls_never_reach_the_tool(start, api):
    gateway = await start(TOOLS[1] | {"name": "create_refund"})
    [entry] = (await listed(gateway, format="openai-strict")).json()["tools"]

    assert entry["function"]["parameters"]["required"] == ["n", "why"]
    assert await gateway.outcome("create_refund", {"n": 1, "why": None}) == "success"
    assert api.received[0].json == {"n": 1}


@pytest.mark.parametrize(
    ("params", "said"),
    [({"format": "claude"}, "openai, openai-strict, anthropic, gemini"), ({"limit": "0"}, "whole number")],
)
async def test_a_wrong_parameter_is_refused_with_the_right_ones(start, params, said):
    response = await listed(await start(*TOOLS), **params)

    assert (response.status_code, response.json()["error"]["code"]) == (400, "malformed_request")
    assert said in response.json()["error"]["next_step"]
