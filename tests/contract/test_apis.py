"""One suite for every API: the same call has the same outcome by each."""

import base64

import pytest
from aiohttp import web

from tests.support.gateway import ALLOW_ALL, KEYS, schema, tool

SALES = tool(
    "query_sales",
    path="/sales/{region}",
    description="Sales totals.",
    when_to_use="You need one day.",
    when_not_to_use="For ranges.",
    input_schema=schema(
        ["date", "region"],
        date={"type": "string", "format": "date"},
        region={"enum": ["east", "west"]},
        limit={"type": "integer"},
    ),
    examples=[{"date": "2024-09-01", "region": "east"}],
    alternatives=[{"tool": "sales_cache", "when": "Yesterday will do."}, {"tool": "payroll", "when": "Never."}],
)
PAYROLL = tool("payroll", input_schema=schema(["hidden_field"], hidden_field={"type": "string"}))
NO_PAYROLL = {"id": "no-payroll", "decision": "deny", "tools": ["payroll"]}
GOOD = {"date": "2024-09-01", "region": "east"}


@pytest.fixture(params=["http", "auto", "legacy"])
def call_tool(request):
    """Calls a tool, and gives the answer as the HTTP API would."""

    async def call(gateway, name, arguments=None, run=None):
        if request.param == "http":
            return await gateway.call(name, arguments, run=run)
        async with gateway.mcp(mode=request.param) as client:
            result = await client.call_tool(name, arguments, meta={"dev.callgate/run": run} if run else None)
        texts = [block.text for block in result.content if block.type == "text"]
        answer = {"success": not result.is_error, **result.meta["dev.callgate/call"]}
        answer["notes"] = [line[6:] for line in texts[-1].splitlines() if line.startswith("Note: ")]
        if not result.is_error:
            return {**answer, "result": result.structured_content}
        error = result.meta["dev.callgate/error"]
        assert result.structured_content is None
        for words in [error["code"], error["message"], error["next_step"], *(a["tool"] for a in error["alternatives"])]:
            assert words in texts[0]
        assert all(violation["message"] in texts[0] for violation in error.get("violations", ()))
        return {**answer, "error": error}

    return call


@pytest.fixture
async def gateway(start):
    return await start(SALES, PAYROLL, tool("sales_cache"), tool("save", "POST"), rules=[ALLOW_ALL, NO_PAYROLL])


async def test_a_good_call_is_sent_answered_and_recorded(gateway, call_tool, api):
    api.next("/sales/east", {"total": 3})
    answer = await call_tool(gateway, "query_sales", GOOD, run="r1")
    assert (answer["success"], answer["result"], answer["run_id"]) == (True, {"total": 3}, "r1")
    assert api.received[0].target == "/sales/east?date=2024-09-01"
    [record] = gateway.audit()
    assert record["call_id"] == answer["call_id"]
    assert (record["agent"], record["run_id"], record["tool"]) == ("alice", "r1", "query_sales")
    assert (record["outcome"], record["executed"], record["rule"]) == ("success", "yes", "everything")
    assert (record["arguments"], record["result"], record["attempts"]) == (GOOD, {"total": 3}, 1)


async def test_repaired_arguments_are_the_ones_sent_and_recorded(gateway, call_tool, api):
    answer = await call_tool(gateway, "query_sales", {"date": "2024-09-01", "region": "EAST", "limit": "5"})
    assert 'limit: read "5" as 5' in answer["notes"]
    assert api.received[0].target == "/sales/east?date=2024-09-01&limit=5"
    assert gateway.audit()[0]["arguments"] == {**GOOD, "limit": 5}


async def test_bad_arguments_get_every_violation_an_example_and_permitted_alternatives(gateway, call_tool, api):
    error = (await call_tool(gateway, "query_sales", {"region": "est"}))["error"]
    assert (error["code"], error["executed"], error["retryable"]) == ("invalid_arguments", "no", False)
    assert error["message"] == "query_sales was not called: 2 arguments are wrong."
    assert {violation["path"] for violation in error["violations"]} == {"/date", "/region"}
    assert error["example"] == GOOD
    assert error["alternatives"] == [{"tool": "sales_cache", "reason": "Yesterday will do."}]
    assert api.received == []


async def test_a_tool_left_out_of_the_list_is_denied_and_audited_and_its_schema_stays_hidden(gateway, call_tool, api):
    answer = await call_tool(gateway, "payroll", {})
    assert (answer["error"]["code"], answer["error"]["rule"]) == ("denied", "no-payroll")
    assert "hidden_field" not in str(answer)
    assert [(record["outcome"], record["rule"]) for record in gateway.audit()] == [("denied", "no-payroll")]
    assert api.received == []


async def test_a_misspelt_name_suggests_permitted_tools_only(gateway, call_tool):
    error = (await call_tool(gateway, "query_sale"))["error"]
    assert (error["code"], error["alternatives"][0]["tool"]) == ("unknown_tool", "query_sales")
    assert (await call_tool(gateway, "payrol"))["error"]["alternatives"] == []


async def test_the_tools_own_error_arrives_in_its_own_words(gateway, call_tool, api):
    api.next("/save", web.json_response({"reason": "no such order"}, status=404))
    error = (await call_tool(gateway, "save", {}))["error"]
    assert (error["code"], error["executed"], error["detail"]) == ("tool_error", "yes", {"reason": "no such order"})


async def test_awkward_values_arrive_unchanged(gateway, call_tool, api):
    arguments = {"big": 10**29 + 1, "name": "Zoë", "nothing": None, "nested": [{"none": None}]}
    api.next("/save", lambda received: received.json)
    assert (await call_tool(gateway, "save", arguments))["result"] == arguments == api.received[0].json


async def test_the_callers_key_never_goes_upstream(gateway, call_tool, api):
    await call_tool(gateway, "save", {}, run="r1")
    assert KEYS["alice"] not in str(api.received[0].headers)
    assert not {"authorization", "x-run-id", "cookie"} & {name.lower() for name in api.received[0].headers}


async def test_a_loop_is_noted_at_the_third_call_and_refused_at_the_fourth(gateway, call_tool, api):
    answers = [await call_tool(gateway, "sales_cache", run="r1") for _ in range(4)]
    assert [bool(answer["notes"]) for answer in answers[:3]] == [False, False, True]
    assert answers[3]["error"]["code"] == "loop_detected"
    assert len(api.received) == 3


async def test_arguments_nested_too_deeply_are_too_large(gateway, call_tool):
    def nested(levels):
        return {"a": nested(levels - 1)} if levels > 1 else {}

    assert (await call_tool(gateway, "save", nested(64)))["success"]
    assert (await call_tool(gateway, "save", nested(65)))["error"]["code"] == "too_large"


async def test_an_unexpanded_variable_is_no_run_id(gateway, call_tool):
    assert (await call_tool(gateway, "save", run="${RUN_ID}"))["error"]["code"] == "malformed_request"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_both_apis_list_the_same_permitted_tools(gateway, mode):
    async with gateway.mcp(mode=mode) as client:
        tools = {entry.name: entry for entry in (await client.list_tools()).tools}
    assert list(tools) == await gateway.tool_names() == ["query_sales", "sales_cache", "save"]
    assert tools["query_sales"].description == (
        "Sales totals.\n\nWhen to use: You need one day.\n\nWhen not to use: For ranges."
    )
    assert (tools["query_sales"].annotations.read_only_hint, tools["save"].annotations.read_only_hint) == (True, False)


BYTES = bytes(range(256))
ENCODED = base64.b64encode(BYTES).decode()


@pytest.mark.parametrize(
    ("body", "content_type", "over_http", "over_mcp"),
    [
        ("Zoë\n".encode(), "text/plain", "Zoë\n", {"text": "Zoë\n"}),
        ("Zoë".encode("latin-1"), "text/csv; charset=ISO-8859-1", "Zoë", {"text": "Zoë"}),
        (b"[1, 2]", "application/json", [1, 2], {"text": "[1, 2]"}),
        (b'{"cut', "application/json", '{"cut', {"text": '{"cut'}),
        (b"", "application/json", None, {"text": ""}),
        (BYTES, "image/png", {"content_type": "image/png", "base64": ENCODED}, {"data": ENCODED}),
        (BYTES, "application/pdf", {"content_type": "application/pdf", "base64": ENCODED}, {"blob": ENCODED}),
    ],
    ids=["text", "latin-1", "array", "not-json", "empty", "image", "blob"],
)
async def test_every_kind_of_result_arrives_intact(gateway, api, body, content_type, over_http, over_mcp):
    api.always("/save", lambda _: web.Response(body=body, headers={"Content-Type": content_type}))
    assert (await gateway.call("save"))["result"] == over_http
    async with gateway.mcp() as client:
        [block] = (await client.call_tool("save")).content
    assert getattr(block, "resource", block).model_dump().items() >= over_mcp.items()
