"""What could be slow to check gets the right verdict, or a refusal that names its limit."""

import pytest

from tests.support.gateway import schema, tool
from tests.support.openapi import INTEGER, STRING, array, record

PASSWORD = "(?=.*[A-Z])(?=.*[0-9]).{8,}"
EXPONENTIAL = "^(?=a)(a|aa)+$"


async def taking(start, field):
    return await start(tool("add", "POST", input_schema=schema(field=field)))


async def said(gateway, value):
    return " ".join(each["message"] for each in (await gateway.error("add", {"field": value}))["violations"])


@pytest.mark.timeout(30)  # Compared pair by pair, these would take an hour.
async def test_many_large_integers_are_checked_for_repeats(start):
    gateway, numbers = await taking(start, {"uniqueItems": True}), [10**30 + n for n in range(60_000)]

    assert await gateway.outcome("add", {"field": numbers}) == "success"
    assert "repeats an item" in await said(gateway, [*numbers, 10**30])


async def test_lookaround_is_matched_or_refused_with_its_limit(start):
    gateway = await taking(start, {"pattern": PASSWORD})

    assert await gateway.outcome("add", {"field": "A1" + "a" * 20_000}) == "success"
    assert "does not match" in await said(gateway, "no capitals 1")
    assert "over the limit of 9 ms" in await said(gateway, "a" * 20_000)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ({"not": {"pattern": EXPONENTIAL}}, "a" * 60 + "b"),
        ({"if": {"pattern": EXPONENTIAL}, "then": False}, "a" * 60 + "b"),
        ({"patternProperties": {EXPONENTIAL: False}}, {"a" * 60 + "b": 1}),
    ],
)
async def test_a_match_that_was_given_up_lets_nothing_through(start, api, field, value):
    assert "over the limit" in await said(await taking(start, field), value)
    assert api.received == []


async def test_a_result_has_the_same_limits(start, api):
    api.always("/read", "a" * 20_000)
    gateway = await start(tool("read", output_schema={"pattern": PASSWORD}))

    error = await gateway.error("read")

    assert error["code"] == "invalid_output" and "over the limit" in error["violations"][0]["message"]


async def test_too_many_wrong_values_are_refused_with_the_limit(start):
    gateway = await taking(start, array({"enum": [f"option_{n}" for n in range(500)]}))

    assert "limit of 1,000 wrong values" in await said(gateway, [f"optoin_{n}" for n in range(1_500)])


async def test_a_large_call_is_still_repaired(start, api):
    gateway = await taking(start, array(record(count=INTEGER, note=STRING, tag=STRING)))

    await gateway.call("add", {"field": [{"count": "5", "note": None, "tag": None}] * 900})

    assert api.received[0].json == {"field": [{"count": 5}] * 900}
