"""No one tool breaks a list, and a result with notes still meets the schema that was listed."""

import json

import jsonschema
import pytest

from callgate_registry.exports import FORMATS
from tests.support.gateway import bearer, tool
from tests.support.odd_tools import (
    ARGUMENTS,
    CLOSED,
    COUNT,
    ODD,
    REPAIRED,
    SOUND,
    holding,
    odd_upstream,
    split_notes,
    upstream_of,
)

both_versions = pytest.mark.parametrize("mode", ["auto", "legacy"])


@both_versions
@pytest.mark.parametrize("written", ["by hand", "upstream"])
async def test_notes_are_in_the_structured_result_and_its_schema_holds(start, api, mode, written):
    if written == "upstream":
        gateway = await start(upstreams=odd_upstream(api))
    else:
        for name, (_, result, _) in SOUND.items():
            api.always(f"/{name}", result)
        gateway = await start(*(tool(name, input_schema=ARGUMENTS, output_schema=SOUND[name][0]) for name in SOUND))
    async with gateway.mcp(mode=mode) as client:  # It checks each result against the listed schema.
        listed = {entry.name: entry.output_schema for entry in (await client.list_tools()).tools}
        for name, (_, result, wrong) in SOUND.items():
            assert (await client.call_tool(name)).structured_content == result
            noted = await client.call_tool(name, REPAIRED)
            assert "limit" in split_notes(noted.structured_content, result)
            assert "limit" in noted.content[-1].text
            assert not jsonschema.Draft202012Validator(listed[name]).is_valid(wrong), name


@both_versions
async def test_a_result_that_is_no_object_is_wrapped_only_to_carry_notes(start, api, mode):
    tools = {"numbers": {"outputSchema": {"type": "array", "items": COUNT}}}
    gateway = await start(upstreams=upstream_of(api, tools, {"numbers": [1, 2]}))
    async with gateway.mcp(mode=mode) as client:
        assert (await client.call_tool("numbers")).structured_content == ([1, 2] if mode == "auto" else None)
        assert "limit" in split_notes(
            (await client.call_tool("numbers", REPAIRED)).structured_content, {"result": [1, 2]}
        )


@both_versions
@pytest.mark.parametrize("result", [{"n": "receipt 7"}, None])
async def test_a_write_that_breaks_its_own_output_schema_is_known_to_have_run(start, api, mode, result):
    gateway = await start(upstreams=upstream_of(api, {"pay": {"outputSchema": CLOSED}}, {"pay": result}))
    async with gateway.mcp(mode=mode, headers={"Idempotency-Key": "k"}) as client:
        for answer in [await client.call_tool("pay") for _ in range(2)]:
            error = answer.meta["dev.callgate/error"]
            assert (error["code"], error["executed"]) == ("invalid_output", "yes")
            assert "do not repeat" in answer.content[0].text
            assert json.loads(answer.content[1].text) == result
    assert (await gateway.call("pay"))["success"]


async def test_a_time_with_no_zone_fails_no_result(start, api):
    tools = {"book": {"outputSchema": holding({"type": "string", "format": "date-time"})}}
    gateway = await start(upstreams=upstream_of(api, tools, {"book": {"n": "2030-01-01T09:00:00"}}))
    async with gateway.mcp() as client:
        assert "format" not in (await client.list_tools()).tools[0].output_schema["properties"]["n"]
        assert not (await client.call_tool("book")).is_error


async def test_a_replay_has_each_note_once(start):
    gateway = await start(tool("pay", "POST", input_schema=ARGUMENTS))
    async with gateway.mcp(headers={"Idempotency-Key": "k"}) as client:
        first, again = [(await client.call_tool("pay", REPAIRED)).structured_content for _ in range(2)]
    assert first.keys() == again.keys()
    assert again["callgate_notes"][:-1] == first["callgate_notes"]


@both_versions
async def test_odd_tools_are_listed_and_can_be_called(start, api, mode):
    gateway = await start(upstreams=odd_upstream(api))
    async with gateway.mcp(mode=mode) as client:
        assert {entry.name for entry in (await client.list_tools()).tools} >= {*SOUND, *ODD}
        for name in ODD:
            assert (await client.call_tool(name)).structured_content == {"n": 1}


async def test_odd_tools_are_in_every_format(start, api):
    gateway = await start(upstreams=odd_upstream(api))
    for query in ({}, *({"format": name} for name in FORMATS)):
        listing = (await gateway.http.get("/v1/tools", params=query, headers=bearer("alice"))).json()["tools"]
        assert {entry.get("function", entry)["name"] for entry in listing} >= {*SOUND, *ODD}


async def test_half_of_a_surrogate_pair_costs_one_character(start, api):
    gateway = await start(
        upstreams=upstream_of(api, {"cut": {"description": "🍋\ud83c"}, "whole": {"title": r"\ud83c"}})
    )
    async with gateway.mcp() as client:
        cut, whole = (await client.list_tools()).tools
    assert (cut.description, whole.title) == ("🍋\ufffd", r"\ud83c")
