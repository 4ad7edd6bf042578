"""A write's `before` and `verify`, through a running gateway."""

import json
from urllib.parse import parse_qs, urlsplit

import mcp_types as types
import pytest
from aiohttp import web

from callgate_gateway.core.call import Agent, Api, Call, Purpose
from callgate_gateway.pipeline.children import call_child
from tests.support import mcp_server
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, schema, tool
from tests.support.http_service import DROP, HANG

pytestmark = pytest.mark.anyio

SKU = {"sku": {"type": "string"}}
READ = {"tool": "get", "args": {"sku": "args.sku"}}
VERIFY = {**READ, "expect": "result.price == args.price"}
GET = tool("get", input_schema=schema(["sku"], **SKU), retry={"attempts": 1}, breaker={"failures": 100})
ONLY_SET = {"id": "set", "decision": "allow", "agents": ["*"], "tools": ["set"]}
NINE = {"sku": "a", "price": 9}
HIDDEN = "zq-supplier"


def write(conclusive=False, **more):
    arguments = schema(["sku", "price"], price={"type": "integer"}, **SKU)
    return tool("set", "POST", input_schema=arguments, **{"verify": VERIFY | {"conclusive": conclusive}, **more})


class Shop:
    def __init__(self, api):
        self.api, self.prices = api, {"a": 5}
        api.always("/get", lambda request: self.get(parse_qs(urlsplit(request.target).query)["sku"][0]))
        api.always("/set", self.applies({"ok": True}))

    def get(self, sku):
        return {"price": self.prices[sku], "supplier": HIDDEN} if sku in self.prices else 404

    def applies(self, answer):
        def handle(request):
            self.prices[request.json["sku"]] = request.json["price"]
            return answer

        return handle

    @property
    def sent(self):
        return [each.target.partition("?")[0][1:] for each in self.api.received]


@pytest.fixture
def shop(api):
    return Shop(api)


def record_of(gateway, answer):
    return next(each for each in gateway.audit() if each["call_id"] == answer["call_id"])


async def test_a_write_is_read_back_with_no_grant_and_the_agent_sees_none_of_it(start, shop, api):
    gateway = await start(GET, write(), rules=[ONLY_SET, ALLOW_BUILTIN], concurrency=1)
    answer = await gateway.call("set", NINE, run="r")
    assert (answer["result"], answer["notes"], shop.sent) == ({"ok": True}, [], ["get", "set", "get"])
    assert record_of(gateway, answer)["verified"] == "passed"
    children = [(each["parent_id"], each["purpose"], each["run_id"]) for each in gateway.audit(tool="get")]
    assert children == [(answer["call_id"], "verify", "r")] * 2

    api.next("/set", {"ok": True})
    failed = await gateway.call("set", {"sku": "a", "price": 1}, run="r")
    told = json.dumps([failed, await gateway.call("gate_status", {}, run="r")])
    assert HIDDEN not in told
    assert '"get"' not in told
    assert "with get" not in told
    assert await gateway.outcome("get", {"sku": "a"}) == "denied"


async def test_a_success_that_did_nothing_is_an_error_that_the_agent_can_repair(start, shop, api, clock):
    gateway = await start(GET, write())
    api.next("/set", *[{"ok": True}] * 4)
    error = await gateway.error("set", NINE, run="r")
    assert (error["code"], error["executed"], error["retryable"]) == ("invalid_output", "yes", False)
    assert "result.price == args.price" in error["message"]
    assert "Read the current state with get. If the change is missing, send it again." in error["next_step"]
    assert sum(clock.sleeps) == pytest.approx(2)
    outcomes = [await gateway.outcome("set", NINE, run="r") for _ in range(4)]
    assert (outcomes, shop.prices) == (["invalid_output"] * 3 + ["success"], {"a": 9})


@pytest.mark.parametrize("conclusive", [False, True])
async def test_repeating_a_write_that_never_works_is_a_loop(start, shop, api, conclusive):
    gateway = await start(GET, write(verify=VERIFY | {"within": 0, "conclusive": conclusive}))
    api.always("/set", {"ok": True})
    outcomes = [await gateway.outcome("set", NINE, run="r") for _ in range(6)]
    assert outcomes == ["invalid_output"] * 5 + ["loop_detected"]


async def test_a_read_that_lags_is_made_again(start, shop, api, clock):
    gateway = await start(GET, write())
    api.next("/get", {"price": 5}, 404, {"price": 5}, {})
    assert await gateway.outcome("set", NINE) == "success"
    assert (shop.sent.count("set"), clock.sleeps) == (1, [0.1, 0.2, 0.4])


async def test_what_is_not_there_reads_as_null(start, shop, api):
    remove = tool("remove", "POST", verify={**READ, "expect": "result == null"})
    gateway = await start(GET, write(), remove)
    api.next("/set", {"ok": True})
    assert await gateway.outcome("set", {"sku": "new", "price": 1}) == "invalid_output"
    assert await gateway.outcome("remove", {"sku": "a"}) == "invalid_output"
    api.next("/remove", lambda _: shop.prices.clear() or DROP)
    assert await gateway.outcome("remove", {"sku": "a"}) == "success"


@pytest.mark.parametrize("lost", [DROP, 502])
async def test_a_lost_answer_whose_check_passes_is_a_success_and_leaves_no_doubt(start, shop, api, lost):
    gateway = await start(GET, write(output_schema=schema(["ok"]), breaker={"failures": 1}))
    api.next("/set", shop.applies(lost))
    answer = await gateway.call("set", NINE, run="r", key="k")
    assert answer["result"] == {"verified": True}
    assert "answer was lost" in answer["notes"][0]
    assert record_of(gateway, answer)["executed"] == "yes"
    assert (await gateway.call("set", NINE, run="r", key="k"))["replay_of"] == answer["call_id"]
    assert shop.sent.count("set") == 1
    assert answer["call_id"] not in json.dumps((await gateway.runs("GET", "/r")).json()["unknown_outcomes"])
    assert await gateway.outcome("set", NINE, run="r") == "success"  # Neither a duplicate, nor an open circuit.


@pytest.mark.parametrize(
    ("price", "reads", "verified", "note"),
    [
        (5, [], "held_before", "passed before the call too"),
        (5, [500], "unchecked", "could not be made before the call"),
        (9, [], "failed", "may still take effect"),
        (9, [{"price": 5}, 500], "unchecked", "could not check"),
    ],
)
async def test_a_check_that_proves_nothing_leaves_a_write_in_doubt(start, shop, api, price, reads, verified, note):
    gateway = await start(GET, write(conclusive=verified != "failed"))
    api.next("/set", DROP)
    api.next("/get", *reads)
    answer = await gateway.call("set", {"sku": "a", "price": price}, run="r")
    assert (answer["error"]["executed"], record_of(gateway, answer)["verified"]) == ("unknown", verified)
    assert note in answer["notes"][0]
    # The gateway's read is not the agent's.
    assert await gateway.outcome("set", {"sku": "a", "price": price}, run="r") == "duplicate_call"
    assert shop.sent.count("set") == 1


@pytest.mark.parametrize(
    ("retry", "answer", "outage", "verified"),
    [
        ({}, DROP, 5, "passed"),
        ({}, DROP, 50, "unchecked"),
        ({"attempts": 4}, DROP, 5, "unchecked"),
        ({}, {"ok": True}, 5, "unchecked"),
    ],
)
async def test_only_the_check_of_a_lost_answer_uses_its_whole_deadline(
    start, shop, api, clock, retry, answer, outage, verified
):
    gateway = await start(GET | {"retry": retry}, write())
    api.next("/set", shop.applies(answer))
    api.next("/get", {"price": 5}, *[503] * outage)
    assert record_of(gateway, await gateway.call("set", NINE))["verified"] == verified
    assert (shop.sent.count("set"), sum(clock.sleeps) < 30) == (1, True)


async def test_a_conclusive_check_lets_even_an_irreversible_write_be_sent_again(start, shop, api):
    gateway = await start(GET, write(conclusive=True, effect="irreversible"))
    api.next("/set", DROP, 503)
    answer = await gateway.call("set", NINE, run="r")
    assert (answer["result"], answer["notes"], shop.sent.count("set")) == ({"ok": True}, [], 3)
    assert [each["outcome"] for each in record_of(gateway, answer)["tries"]] == ["dropped", "http_503", "success"]
    assert await gateway.outcome("set", NINE, run="r") == "duplicate_call"


async def test_a_timeout_leaves_time_for_a_conclusive_retry(start, shop, api, clock, timers):
    gateway = await start(GET, write(conclusive=True, timeout=7))
    hurried = timers.hurry(7)

    def slow(_):
        clock.advance(7)
        return HANG

    api.next("/set", slow)
    api.next("/get", {"price": 5}, lambda _: setattr(hurried, "seconds", 7) or {"price": 5})
    assert await gateway.outcome("set", NINE) == "success"


@pytest.mark.parametrize(("answers", "code"), [([DROP] * 4, "upstream_failed"), ([{"ok": True}], "invalid_output")])
async def test_a_write_proved_not_to_have_happened_gives_everything_back(start, shop, api, answers, code):
    limit = {"id": "total", "per": "agent", "tools": ["set"], "sum": {"of": "args.price", "max": 9}}
    gateway = await start(GET, write(conclusive=True, effect="irreversible"), policy={"limits": [limit]})
    api.next("/set", *answers)
    error = await gateway.error("set", NINE, run="r", key="k")
    assert (error["code"], error["executed"], error["retryable"]) == (code, "no", True)
    assert shop.sent.count("set") == len(answers)
    assert (await gateway.call("set", NINE, run="r", key="k"))["result"] == {"ok": True}


async def test_an_irreversible_write_with_no_effect_is_not_called_done(start, shop, api):
    gateway = await start(GET, write(effect="irreversible"))
    api.next("/set", {"ok": True})
    answer = await gateway.call("set", NINE, run="r")
    assert "tell the user" in answer["error"]["next_step"]
    assert answer["call_id"] in json.dumps((await gateway.runs("GET", "/r")).json()["unknown_outcomes"])
    repeat = await gateway.error("set", NINE, run="r")
    assert (repeat["code"], repeat["detail"]["executed"]) == ("duplicate_call", "unknown")
    assert await gateway.outcome("set", NINE, run="r", key="new") == "success"


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"rules": [ALLOW_ALL, {"id": "no", "decision": "deny", "tools": ["get"]}]}, "denied"),
        ({"rules": [ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["get"]}]}, "approval_required"),
        ({"policy": {"limits": [{"id": "none", "per": "run", "tools": ["get"], "calls": 0}]}}, "budget_exceeded"),
    ],
)
async def test_policy_binds_a_check_and_then_the_write_stands_as_it_was(start, shop, files, why):
    gateway = await start(GET, write(), **files)
    answer = await gateway.call("set", NINE, run="r")
    assert answer["notes"] == [f"The gateway could not check whether the call took effect ({why})."]
    assert (answer["result"], shop.sent) == ({"ok": True}, ["set"])
    assert (await gateway.admin("GET", "/approvals")).json()["approvals"] == []


async def test_a_fallback_does_not_answer_for_a_check(start, shop, api):
    gateway = await start(GET | {"fallback": "cached"}, tool("cached"), write())
    api.always("/get", 500)
    assert record_of(gateway, await gateway.call("set", NINE))["verified"] == "unchecked"
    assert "cached" not in shop.sent


async def test_before_and_written_reach_the_check_exactly(start, api):
    serial = 10**30 + 1
    verify = {"tool": "get", "args": {"sku": "written.sku", "serial": "before.serial", "region": "args.region"}}
    verify["expect"] = "result.count == before.count + args.by"
    add = tool("add", "POST", input_schema=schema(by={"default": 2}, region={}), before={"tool": "get"}, verify=verify)
    gateway = await start(tool("get"), add)
    api.next("/get", {"count": 1, "serial": serial}, {"count": 3})
    api.next("/add", {"sku": "b"}, DROP)
    assert record_of(gateway, await gateway.call("add", {}))["verified"] == "passed"
    assert [each.target for each in api.received] == ["/get", "/add", f"/get?sku=b&serial={serial}"]
    answer = await gateway.call("add", {})
    assert answer["error"]["executed"] == "unknown"
    assert "needs the answer that was lost" in answer["notes"][0]


async def test_a_resend_under_the_first_key_is_not_taken_for_a_write_that_did_nothing(start, shop, api):
    steps = {"before": READ, "verify": {**READ, "expect": "result.price > before.price"}}
    gateway = await start(GET, write(**steps, idempotency_header="Key", retry={"attempts": 1}))
    api.next("/set", shop.applies(DROP))
    api.next("/get", {"price": 5}, 500)
    assert (await gateway.error("set", NINE, run="r"))["executed"] == "unknown"
    assert await gateway.outcome("set", NINE, run="r") == "success"


async def test_a_write_is_not_sent_without_its_before(start, shop, api):
    ask = {"id": "ask", "decision": "require_approval", "tools": ["get"], "when": "args.sku == 'held'"}
    undo = {"tool": "set", "args": {"sku": "args.sku", "price": "before.price"}}
    gateway = await start(GET, write(before=READ, undo=undo), rules=[ONLY_SET, ask])
    api.next("/get", 503)
    error = await gateway.error("set", NINE, key="k")
    assert (error["code"], error["executed"], error["retryable"]) == ("upstream_failed", "no", True)
    assert "503" not in json.dumps(error)
    assert await gateway.outcome("set", NINE, key="k") == "success"
    assert shop.sent == ["get", "get", "set", "get"]  # One read serves both `before` and the check's first half.

    error = await gateway.error("set", {"sku": "held", "price": 1})
    assert (error["code"], shop.prices) == ("approval_required", {"a": 9})
    await gateway.admin("POST", f"/approvals/{error['approval_id']}/approve")
    assert await gateway.outcome("set", {"sku": "held", "price": 1}) == "success"


@pytest.mark.parametrize(
    ("rules", "marks", "is_told"),
    [([ALLOW_ALL], {}, True), ([ONLY_SET], {}, False), ([ALLOW_ALL], {"untrusted": True}, False)],
)
async def test_why_before_was_refused_is_told_to_an_agent_that_could_ask(start, shop, api, rules, marks, is_told):
    gateway = await start(GET | marks, write(before=READ), rules=rules)
    api.next("/get", 400)
    error = await gateway.error("set", NINE)
    assert (error["code"], error["executed"]) == ("tool_error", "no")
    assert error.get("detail") == ({"error": "status 400"} if is_told else None)


async def test_a_check_sees_masked_values_and_stores_none(start, shop, api):
    verify = {"tool": "find", "args": {"name": "before.supplier"}, "expect": "result.supplier.startsWith('zq')"}
    mask = {"id": "m", "agents": ["*"], "tools": ["*"], "fields": ["supplier"]}
    gateway = await start(GET, tool("find"), write(before=READ, verify=verify), policy={"masks": [mask]})
    api.always("/find", {"supplier": HIDDEN})
    assert record_of(gateway, await gateway.call("set", NINE, run="r"))["verified"] == "passed"
    assert api.received[-1].target == f"/find?name={HIDDEN}"
    assert gateway.audit(tool="find")[0]["arguments"] == {"name": "[masked]"}
    api.always("/find", lambda _: web.Response(status=400, text=f"Nobody is called {HIDDEN}."))
    assert record_of(gateway, await gateway.call("set", NINE, run="r"))["verified"] == "unchecked"
    assert HIDDEN.encode() not in gateway.stored_bytes()


async def test_the_gateways_reads_unlock_nothing_for_the_agent(start, shop):
    after_read = {**ONLY_SET, "id": "after", "tools": ["pay"], "when": "'get' in run.succeeded || 'l' in run.labels"}
    gateway = await start(GET | {"labels": ["l"]}, write(), tool("pay", "POST"), rules=[ONLY_SET, after_read])
    assert await gateway.outcome("set", NINE, run="r") == "success"
    assert await gateway.outcome("pay", {}, run="r") == "denied"


async def test_a_halt_that_comes_during_before_stops_the_write(start, shop, api):
    gateway = await start(GET, write(before=READ))

    async def halt(_):
        await gateway.admin("POST", "/halts", {"scope": "all", "reason": "Incident."})
        return {"price": 5}

    api.next("/get", halt)
    error = await gateway.error("set", NINE)
    assert (error["code"], error["executed"], shop.sent) == ("halted", "no", ["get"])


async def test_a_check_whose_tool_turns_out_to_be_a_write_is_not_made(start, shop):
    running = await start(GET, write())
    gateway, parent = running.gateway, Call(Agent("alice"), Api("http"), "other")
    answer = await call_child(gateway.execute, parent, Purpose.VERIFY, "set", NINE, gateway.snapshots.snapshot)
    assert (answer.error.code, shop.sent) == ("denied", [])


class McpShop(mcp_server.Fixture):
    def __init__(self, legacy):
        super().__init__(legacy)
        self.price, self.faults, self.errors = 5, [], []
        self.tools = [
            mcp_server.tool("get", "Read.", **SKU),
            mcp_server.tool("set", "Write.", schema(["ok"]), price={"type": "integer"}, **SKU),
        ]

    async def call_tool(self, ctx, params):
        if params.name == "get":
            if self.errors:
                return types.CallToolResult(content=[types.TextContent(text=self.errors.pop(0))], is_error=True)
            return mcp_server.json_result({"price": self.price})
        fault = self.faults.pop(0)
        if fault != "idle":
            self.price = params.arguments["price"]
        if fault == "lost":
            self.drop_connections()
        return types.CallToolResult(content=[], structured_content={"ok": True})


async def test_an_mcp_tool_under_another_name_is_verified_for_an_mcp_client(start):
    async with mcp_server.http_server(kind=McpShop) as server:
        server.faults = ["idle", "lost"]
        tools = [{"name": "get", "effect": "read"}, {"name": "set", "verify": VERIFY}]
        tools.append({"name": "set_a", "from": "set", "set": {"sku": "'a'"}})
        gateway = await start(*tools, upstreams={"shop": {"mcp": {"url": server.url}, "prefix": ""}})
        await gateway.until_listed("set_a")
        async with gateway.mcp() as client:
            idle = await client.call_tool("set_a", {"price": 9})
            lost = await client.call_tool("set_a", {"price": 9})
            listed = next(each for each in (await client.list_tools()).tools if each.name == "set_a")
    assert listed.output_schema["anyOf"][0]["required"] == ["ok"]
    assert idle.is_error
    assert idle.content[0].text.startswith("invalid_output: set_a answered with success")
    assert not lost.is_error
    assert lost.structured_content["verified"] is True


async def test_an_mcp_error_reads_as_null_only_if_it_says_not_found(start):
    async with mcp_server.http_server(kind=McpShop) as server:
        server.faults, server.errors = [None], ["Access denied", "Price Not Found: a"]
        keys = {
            "before": READ | {"not_found": "not found"},
            "verify": READ | {"expect": "before == null && result.price == 9"},
        }
        upstreams = {"shop": {"mcp": {"url": server.url}, "prefix": ""}}
        gateway = await start({"name": "get", "effect": "read"}, {"name": "set", **keys}, upstreams=upstreams)
        await gateway.until_listed("set")
        assert (await gateway.outcome("set", NINE), server.price) == ("tool_error", 5)
        assert (await gateway.outcome("set", NINE), server.price) == ("success", 9)
