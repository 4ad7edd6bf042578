"""Useless results, unavailable tools, and results too long to read at once."""

import json

import pytest

from callgate_gateway.config.deployment import InvalidDeployment
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, schema, tool

LIVE = tool("live", fallback="cache", input_schema=schema(n={"type": "integer"}))
CACHE = tool("cache", fallback="archive")


@pytest.mark.parametrize(
    ("answer", "outcome"), [({"rows": [1]}, "success"), ({"rows": []}, "invalid_output"), ({}, "invalid_output")]
)
async def test_a_result_must_meet_what_is_expected_of_it(start, api, answer, outcome):
    gateway = await start(tool("query", expect="size(result.rows) > 0"))
    api.next("/query", answer)
    assert await gateway.outcome("query") == outcome
    assert (gateway.audit()[0]["executed"], gateway.audit()[0]["result"]) == ("yes", answer)


async def test_a_fallback_answers_for_a_tool_that_is_down_or_whose_circuit_is_open(start, api):
    gateway = await start(LIVE, CACHE, tool("archive"))
    api.always("/live", 503)
    for number in range(4):
        answer = await gateway.call("live", {"n": str(number)})
        assert (answer["answered_by"], answer["result"]["target"]) == ("cache", f"/cache?n={number}")
    first, second = gateway.audit()[-2:]
    assert (first["tool"], first["attempts"], first["answered_by"]) == ("live", 0, "cache")
    assert (second["tool"], second["stands_in_for"]) == ("cache", first["call_id"])


async def test_a_fallback_is_one_hop_and_the_first_error_stands(start, api):
    gateway = await start(LIVE, CACHE, tool("archive"))
    api.always("/live", 503)
    api.always("/cache", 503)
    assert (await gateway.error("live"))["message"].startswith("live failed")
    assert [record["tool"] for record in gateway.audit()] == ["live", "cache"]


@pytest.mark.parametrize(
    ("rule", "status", "arguments", "outcome"),
    [
        ({"decision": "deny", "tools": ["cache"]}, 503, {}, "upstream_failed"),
        ({"decision": "deny", "tools": ["live"]}, 503, {}, "denied"),
        ({"decision": "require_approval", "tools": ["live"]}, 503, {}, "approval_required"),
        ({"decision": "deny", "tools": ["archive"]}, 404, {}, "tool_error"),
        ({"decision": "deny", "tools": ["archive"]}, 503, {"n": "x"}, "invalid_arguments"),
    ],
)
async def test_a_fallback_never_hides_a_refusal_or_the_tools_own_error(start, api, rule, status, arguments, outcome):
    gateway = await start(LIVE, CACHE, tool("archive"), rules=[ALLOW_ALL, {"id": "rule", **rule}])
    api.always("/live", status)
    assert await gateway.outcome("live", arguments) == outcome
    assert not [received for received in api.received if "cache" in received.target]


@pytest.mark.parametrize(
    ("tools", "fault"),
    [
        ([tool("a", fallback="b"), tool("b", "POST")], "the effect of b is write"),
        ([tool("a", "POST", fallback="b"), tool("b")], "the effect of a is write"),
        ([tool("a", fallback="c")], 'no tool is named "c"'),
        ([tool("a", expect="rslt.ok")], "expect: bad condition"),
    ],
)
async def test_a_faulty_fallback_or_expectation_stops_the_start(start, tools, fault):
    with pytest.raises(InvalidDeployment, match=fault):
        await start(*tools)


BIG = {"rows": [f"Zoë {number}" for number in range(20_000)]}


async def test_a_long_result_is_previewed_and_pages_back_whole(start, api):
    gateway = await start(tool("dump", inline_limit=30_000), rules=[ALLOW_ALL, ALLOW_BUILTIN])
    api.next("/dump", BIG)
    page = preview = (await gateway.call("dump", run="r"))["result"]
    text = preview["preview"]
    assert len(text) == 30_000
    await gateway.restart()
    while page["next_offset"] is not None:
        answer = await gateway.call(
            "gate_read_result", {"result_id": preview["result_id"], "offset": page["next_offset"]}, run="r"
        )
        page, text = answer["result"], text + answer["result"]["text"]
        assert answer["notes"] == []
    assert json.loads(text) == BIG
    for elsewhere in ({"run": "other"}, {"run": "r", "agent": "bob"}):
        assert (
            await gateway.outcome("gate_read_result", {"result_id": preview["result_id"]}, **elsewhere) == "tool_error"
        )


async def test_an_agent_that_cannot_page_gets_the_whole_result(start, api):
    gateway = await start(tool("dump", inline_limit=100))
    api.next("/dump", BIG)
    assert (await gateway.call("dump"))["result"] == BIG
