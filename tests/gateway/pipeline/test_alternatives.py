"""Finding tools: by asking, and as stand-ins that nobody declared."""

from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, tool

WEATHER = "Gets the current weather for a city."
TOOLS = [
    tool("get_weather", description=WEATHER),
    tool("get_weather_backup", description=WEATHER),
    tool("get_weather_paid", "POST", description=WEATHER),
    tool("get_weather_secret", description=WEATHER),
    tool("list_invoices", description="Lists a customer's invoices."),
]
RULES = [ALLOW_ALL, ALLOW_BUILTIN, {"id": "no", "decision": "deny", "tools": ["*_secret"]}]


async def test_a_stand_in_is_a_strong_match_that_is_permitted_and_no_less_safe(start, api):
    gateway = await start(*TOOLS, rules=RULES)
    api.always("/get_weather", 503)
    api.always("/list_invoices", 503)
    assert [offer["tool"] for offer in (await gateway.error("get_weather"))["alternatives"]] == ["get_weather_backup"]
    assert (await gateway.error("list_invoices"))["alternatives"] == []


async def test_no_other_write_is_offered_after_one_that_may_have_happened(start, api):
    gateway = await start(tool("pay", "POST", alternatives=["wire", "look"]), tool("wire", "POST"), tool("look"))
    api.next("/pay", 500)
    assert [offer["tool"] for offer in (await gateway.error("pay"))["alternatives"]] == ["look"]


async def test_the_search_tool_finds_only_what_the_agent_may_call(start):
    gateway = await start(*TOOLS, rules=RULES)
    found = (await gateway.call("gate_find_tools", {"query": "secret weather"}))["result"]["tools"]
    assert {entry["name"] for entry in found} == {"get_weather", "get_weather_backup", "get_weather_paid"}


async def test_a_built_in_tool_needs_a_grant(start):
    assert await (await start(*TOOLS)).outcome("gate_find_tools", {"query": "weather"}) == "denied"
