"""What holds for a call on both transports and in both protocol versions."""

import asyncio

import pytest

from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES, Attempt, Fault
from tests.support.mcp_client import call, http, running, stdio, text_of
from tests.support.mcp_server import MIXED_RESULT, TOOLS, http_server, stdio_command
from tests.support.waiting import until


@pytest.fixture(scope="module", params=["stdio-modern", "stdio-legacy", "http-modern", "http-legacy"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
async def upstream(kind):
    legacy = kind.endswith("legacy")
    if kind.startswith("stdio"):
        async with running(stdio(stdio_command(legacy))) as upstream:
            yield upstream
    else:
        async with http_server(legacy) as server, running(http(server.url)) as upstream:
            yield upstream


async def count(upstream, what):
    record = await call(upstream, "record")
    return [entry["name"] for entry in record["calls"]].count("hang") if what == "hangs" else len(record[what])


async def reaches(upstream, what, expected):
    async def reached():
        return await count(upstream, what) == expected

    await until(reached)


async def test_the_newest_shared_version_is_spoken(upstream, kind):
    assert (upstream.state, upstream.problem) == ("up", None)
    assert (await call(upstream, "record"))["version"] == ("2025-11-25" if "legacy" in kind else "2026-07-28")


async def test_every_page_of_tools_is_listed_in_wire_form(upstream):
    assert upstream.tools[: len(TOOLS)] == [tool.model_dump(by_alias=True, exclude_none=True) for tool in TOOLS]
    assert upstream.listing_problems == []


async def test_a_mixed_result_arrives_as_the_tool_gave_it(upstream):
    attempt = Attempt({})
    delivery = await upstream.send("mixed", attempt)
    assert (delivery.fault, delivery.reply.result, attempt.sent) == (None, MIXED_RESULT, True)


async def test_nulls_and_long_integers_survive_both_ways(upstream):
    arguments = {"none": None, "nested": [{"none": None}], "long": 10**29 + 1, "text": "é\n\u2028"}
    assert await call(upstream, "echo", **arguments) == arguments


async def test_an_argument_that_is_mirrored_in_a_header_is_accepted(upstream):
    assert await call(upstream, "regional", region="Zürich") == {"region": "Zürich"}


async def test_an_error_from_a_tool_with_an_output_schema_keeps_its_words(upstream):
    for _ in range(10):
        delivery = await upstream.send("fail", Attempt({}))
        assert (delivery.fault, text_of(delivery)) == (Fault.TOOL_ERROR, "No such order.")
    assert upstream.state == "up"


@pytest.mark.parametrize(
    ("code", "fault"),
    [(-32602, Fault.TOOL_ERROR), (-32601, Fault.TOOL_ERROR), (404, Fault.TOOL_ERROR), (-32603, Fault.GARBLED)],
)
async def test_a_json_rpc_error_says_whose_fault_it_is(upstream, code, fault):
    delivery = await upstream.send("rpc_error", Attempt({"code": code}))
    assert (delivery.fault, text_of(delivery)) == (fault, "The fixture objects.")
    assert delivery.reply.result["isError"] is True


async def test_only_an_error_that_comes_in_place_of_the_tool_is_a_rejection(upstream):
    async def rejected(name, **arguments):
        return (await upstream.send(name, Attempt(arguments))).rejected

    assert [await rejected("rpc_error", code=code) for code in (-32021, -32042)] == [True] * 2
    assert [await rejected("rpc_error", code=code) for code in (-32600, -32601, -32602, -32603, 0, 7)] == [False] * 6
    assert not await rejected("rpc_error", code=-32602, text="Invalid structured content for tool pay")
    assert not await rejected("fail")


async def test_large_results_are_whole_and_one_past_the_limit_spoils_nothing(upstream):
    for size in (200_000, 2_000_000, 15 * 1024 * 1024):
        assert len(text_of(await upstream.send("big", Attempt({"size": size})))) == size
    attempt = Attempt({"size": MAX_RESULT_BYTES + 1})
    assert ((await upstream.send("big", attempt)).fault, attempt.sent) == (Fault.TOO_LARGE, True)
    assert await call(upstream, "echo", text="small") == {"text": "small"}


async def test_progress_arrives_in_order_and_a_failing_listener_costs_nothing(upstream):
    reports = []

    async def on_progress(*report):
        reports.append(report)
        raise ConnectionError("the agent has gone")

    assert (await upstream.send("progress", Attempt({"steps": 2}, on_progress=on_progress))).fault is None
    assert reports == [(1, 2, "step 1"), (2, 2, "step 2")]


async def test_cancelled_calls_stop_at_the_server_and_disturb_no_other(upstream):
    survivor, *doomed = [asyncio.create_task(upstream.send("hang", Attempt({}))) for _ in range(111)]
    await reaches(upstream, "hangs", 111)
    for task in doomed:
        task.cancel()
    await reaches(upstream, "cancelled", 110)
    assert all(task.cancelled() for task in doomed)
    await call(upstream, "release")
    assert (await survivor).fault is None


async def test_an_announced_tool_is_listed(upstream):
    await call(upstream, "add_tool", name="newcomer")
    await until(lambda: upstream.tools[-1]["name"] == "newcomer")
    assert await call(upstream, "newcomer", a=1) == {"a": 1}
