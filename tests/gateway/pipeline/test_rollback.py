"""Rolling runs back through a running gateway, on both stores, against a shop that keeps state."""

import asyncio
import io
import json

import httpx
import pytest
from aiohttp import web

from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.core.call import Agent, Api, Call
from callgate_gateway.pipeline import rollback_lease
from callgate_gateway.runs.undo_report import Asker, RollbackRequest
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, KEYS, schema, tool, write_deployment
from tests.support.http_service import DROP
from tests.support.server_process import server_process
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

ANY = {}
READ = {"tool": "get", "args": {"sku": "args.sku"}}
PUT_BACK = {"tool": "put", "args": {"sku": "args.sku", "price": "before.price"}}
RESTORES = {"before": READ, "undo": PUT_BACK}
CHECKED = {"verify": READ | {"expect": "result.price == args.price"}, **RESTORES}
PRICE = schema(["sku"], sku=ANY, price=ANY)
TAKE = {"tool": "take", "args": {"amount": "args.amount"}}
TOOLS = (
    tool("get", "POST", effect="read", input_schema=PRICE),
    tool("put", "POST", effect="idempotent", input_schema=PRICE, **CHECKED),
    tool("put_unchecked", "POST", "/put", effect="idempotent", input_schema=PRICE, **RESTORES),
    tool(
        "put_stamped",
        "POST",
        "/put",
        effect="write",
        input_schema=PRICE,
        verify=READ | {"expect": "result.version == written.version"},
        **RESTORES,
    ),
    tool("add", "POST", effect="write", input_schema=schema(amount=ANY), undo=TAKE),
    tool("pay", "POST", "/add", effect="irreversible", input_schema=schema(amount=ANY), undo=TAKE),
    tool(
        "add_once",
        "POST",
        effect="write",
        input_schema=schema(amount=ANY),
        idempotency_header="Key",
        retry={"attempts": 1},
        undo=TAKE,
    ),
    tool("take", "POST", effect="write", input_schema=schema(amount=ANY)),
    tool("mail", "POST", effect="irreversible"),
)
GRANT = {"id": "back", "decision": "allow", "agents": ["alice"], "tools": ["gate_rollback"]}


class Shop:
    def __init__(self, api):
        self.api, self.prices, self.version, self.total, self.keys = api, {"a": 1, "b": 2}, 0, 0, set()
        for name in ("get", "put", "add", "add_once", "take"):
            api.always(f"/{name}", lambda request, name=name: getattr(self, name)(request))

    def get(self, request):
        return {"price": self.prices[request.json["sku"]], "version": self.version}

    def put(self, request):
        self.prices[request.json["sku"]] = request.json["price"]
        self.version += 1
        return self.get(request)

    def add(self, request):
        self.total += request.json["amount"]
        return {}

    def add_once(self, request):
        if request.headers["Key"] not in self.keys:
            self.keys.add(request.headers["Key"])
            self.add(request)
        return {}

    def take(self, request):
        self.total -= request.json["amount"]
        return {}

    def sent(self, name):
        return [each.json for each in self.api.received if each.target == f"/{name}"]

    def loses_answer(self, name):
        self.api.next(f"/{name}", lambda request: (getattr(self, name)(request), DROP)[1])

    def holds(self, name):
        """The next request waits until the service is released, and then takes effect."""

        async def held(request):
            await self.api.released.wait()
            return getattr(self, name)(request)

        self.api.next(f"/{name}", held)


@pytest.fixture
def shop(api):
    return Shop(api)


@pytest.fixture(params=["embedded", pytest.param("redis", marks=pytest.mark.redis)])
def open_shop(request, start, shop):
    store = {"store": request.getfixturevalue("redis_store")} if request.param == "redis" else {}
    return lambda *rules, **files: start(*TOOLS, rules=[ALLOW_ALL, ALLOW_BUILTIN, *rules], **store, **files)


async def write(gate, name, run="r", key=None, **arguments):
    answer = await gate.call(name, arguments, run=run, key=key)
    assert answer["success"], answer
    return answer["call_id"]


async def roll_back(gate, run="r", **body):
    return (await gate.runs("POST", f"/{run}/rollback", body)).raise_for_status().json()


def ids(items):
    return [item["call_id"] for item in items]


def reasons(items):
    return [item["reason"] for item in items]


async def test_a_run_and_its_children_go_back_newest_first_and_only_once(open_shop, shop):
    gate = await open_shop()
    await gate.runs("POST", body={"id": "r", "tools": ["put", "add", "mail"]})
    await gate.runs("POST", body={"id": "child", "parent": "r"})
    first = await write(gate, "put", sku="a", price=10)
    second = await write(gate, "put", "child", sku="a", price=20)
    mail = await write(gate, "mail")
    third, fourth = await write(gate, "add", amount=5), await write(gate, "add", amount=5)
    await write(gate, "put", "other", sku="b", price=7)
    await gate.runs("PATCH", "/r", {"status": "failed"})

    preview = await roll_back(gate, dry_run=True)
    assert ids(preview["undone"]) == [fourth, third, second, first]
    assert (shop.prices["a"], shop.total) == (20, 10)

    report = await roll_back(gate)
    assert ids(report["undone"]) == [fourth, third, second, first]
    assert (ids(report["cannot_undo"]), reasons(report["cannot_undo"])) == ([mail], ["no_undo"])
    assert (report["failed"], report["complete"]) == ([], False)
    assert (shop.prices, shop.total) == ({"a": 1, "b": 7}, 0)
    undo = next(call for call in gate.audit() if call["call_id"] == report["undone"][2]["undo_call_id"])
    assert (undo["purpose"], undo["parent_id"], undo["run_id"]) == ("undo", second, "child")
    (ended,) = [event["detail"] for event in gate.events() if event["action"] == "rollback_ended"]
    assert (ended["undone"], ended["cannot_undo"]) == (4, 1)

    assert (await roll_back(gate))["undone"] == []
    assert (shop.prices, shop.total) == ({"a": 1, "b": 7}, 0)


async def test_it_goes_back_to_a_write_a_read_or_a_finished_step(open_shop, shop):
    gate = await open_shop()
    plan = [{"id": "one", "goal": "First", "tools": ["add"]}, {"id": "two", "goal": "Next", "tools": ["add"]}]
    (await gate.runs("POST", body={"id": "r", "plan": plan})).raise_for_status()
    await write(gate, "add", amount=1)
    await gate.runs("POST", "/r/finish_step", {"id": "one"})
    await write(gate, "add", amount=2)
    read = await write(gate, "get", sku="a")
    kept = await write(gate, "add", amount=4)
    await write(gate, "add", amount=8)
    await gate.runs("POST", "/r/finish_step", {"id": "two"})

    for to in ("onw", await write(gate, "add", "other", amount=0)):
        assert (await gate.runs("POST", "/r/rollback", {"to": to})).status_code == 404
    assert ((await roll_back(gate, to=kept))["reopened"], shop.total) == (["two"], 7)
    assert (len((await roll_back(gate, to=read))["undone"]), shop.total) == (1, 3)
    assert ((await roll_back(gate, to="one"))["reopened"], shop.total) == ([], 1)
    assert ((await roll_back(gate))["reopened"], shop.total) == (["one"], 0)
    assert (await gate.runs("POST", "/implicit/rollback")).status_code == 400
    assert (await gate.runs("POST", "/r/rollback", agent="bob")).status_code == 404


@pytest.mark.parametrize("name", ["put", "put_stamped"])
async def test_it_stops_before_a_change_that_someone_made_between_two_writes(open_shop, shop, name):
    gate = await open_shop()
    older = await write(gate, "add", amount=1)
    first = await write(gate, name, sku="a", price=10)
    await write(gate, "put", "someone-else", sku="a", price=99)
    later = [await write(gate, name, sku="a", price=price) for price in (20, 30)]

    report = await roll_back(gate)
    assert ids(report["undone"]) == later[::-1]
    assert (ids(report["failed"]), reasons(report["failed"]), report["remaining"]) == ([first], ["conflict"], 1)
    assert (shop.prices["a"], shop.total) == (99, 1)

    assert ids((await roll_back(gate, skip=[first]))["undone"]) == [older]
    assert (shop.prices["a"], shop.total) == (99, 0)


async def test_a_check_that_cannot_run_stops_it_and_a_late_read_does_not(open_shop, shop, api):
    gate = await open_shop()
    await write(gate, "put", sku="a", price=10)
    api.next("/get", 403, 403)
    assert reasons((await roll_back(gate))["failed"]) == ["unchecked"]
    api.next("/get", {"price": 5}, {"price": 5})
    assert ((await roll_back(gate))["complete"], shop.prices["a"]) == (True, 1)


async def test_only_writes_that_took_effect_are_undone(open_shop, shop, api):
    gate = await open_shop()
    api.next("/add", 400)
    api.next("/put", {})
    assert await gate.outcome("add", {"amount": 1}, run="r") == "tool_error"
    assert await gate.outcome("put", {"sku": "a", "price": 10}, run="r") == "invalid_output"
    assert (await roll_back(gate)).items() >= {"undone": [], "complete": True}.items()

    shop.loses_answer("add")
    lost = await gate.call("add", {"amount": 2}, run="r")
    shop.loses_answer("add_once")
    assert (await gate.error("add_once", {"amount": 4}, run="r"))["executed"] == "unknown"
    resent = await write(gate, "add_once", amount=4)
    report = await roll_back(gate)
    assert (ids(report["undone"]), shop.total) == ([resent], 2)
    assert (ids(report["cannot_undo"]), reasons(report["cannot_undo"])) == ([lost["call_id"]], ["in_doubt"])


async def test_an_undo_whose_answer_is_lost_is_not_sent_again(open_shop, shop, api):
    gate = await open_shop()
    await write(gate, "add", amount=1)
    doubtful = await write(gate, "add", amount=2)
    api.next("/take", 409)
    assert reasons((await roll_back(gate))["failed"]) == ["tool_error"]
    shop.loses_answer("take")
    assert reasons((await roll_back(gate))["failed"]) == ["in_doubt"]

    report = await roll_back(gate)
    assert (ids(report["cannot_undo"]), len(report["undone"]), shop.total) == ([doubtful], 1, 0)


async def test_an_undone_call_may_be_made_again(open_shop, shop):
    gate = await open_shop({"id": "paid", "decision": "deny", "tools": ["mail"], "when": '!("pay" in run.succeeded)'})
    for _ in range(5):
        await write(gate, "pay", amount=1)
        await write(gate, "add_once", key="same", amount=2)
        assert shop.total == 3
        assert await gate.outcome("pay", {"amount": 1}, run="r") == "duplicate_call"
        assert ((await roll_back(gate))["complete"], shop.total) == (True, 0)
    assert await gate.outcome("mail", run="r") == "denied"


async def test_approval_rules_and_halts_bind_an_undo(open_shop, shop):
    gate = await open_shop({"id": "ask", "decision": "require_approval", "tools": ["take"]})
    await write(gate, "add", amount=1)
    assert "approval" in (await roll_back(gate, dry_run=True))["undone"][0]["message"]
    (held,) = (await roll_back(gate))["failed"]
    assert (held["reason"], shop.total) == ("approval_required", 1)
    approval = (await gate.admin("POST", f"/approvals/{held['approval_id']}/approve")).json()
    assert approval["undoes"] == held["call_id"]
    halt = (await gate.admin("POST", "/halts", {"scope": "run", "name": "r", "agent": "alice"})).json()
    assert reasons((await roll_back(gate))["failed"]) == ["halted"]
    await gate.admin("DELETE", f"/halts/{halt['id']}")
    assert ((await roll_back(gate))["complete"], shop.total) == (True, 0)


async def test_the_tool_needs_a_grant_by_its_exact_name(open_shop, shop):
    gate = await open_shop(GRANT, {"id": "any", "decision": "allow", "agents": ["bob"], "tools": ["*", "gate_r*"]})
    assert "gate_rollback" not in await gate.tool_names("bob")
    assert await gate.outcome("gate_rollback", agent="bob", run="r") == "denied"
    await gate.runs("POST", body={"id": "r", "budget": {"calls": 1}, "tools": ["add"]})
    made = await write(gate, "add", amount=1)
    assert ids((await gate.call("gate_rollback", run="r"))["result"]["undone"]) == [made]
    assert shop.total == 0


async def test_it_waits_for_an_open_write_and_admits_no_new_one(open_shop, shop, api):
    gate = await open_shop()
    shop.holds("add")
    slow = asyncio.create_task(write(gate, "add", amount=1))
    await until(lambda: shop.sent("add"))
    rolling = asyncio.create_task(roll_back(gate))

    async def is_refused():
        return await gate.outcome("add", {"amount": len(api.received)}, run="r") == "in_progress"

    await until(is_refused)
    assert shop.sent("take") == []
    await write(gate, "add", "other", amount=0)
    api.release()
    assert await slow in ids((await rolling)["undone"])
    assert shop.total == 0


async def test_two_replicas_that_roll_back_at_once_undo_each_write_once(start, redis_store, shop):
    replicas = [await start(*TOOLS, store=redis_store) for _ in range(2)]
    made = [await write(replicas[amount % 2], "add", amount=amount) for amount in range(60)]
    reports = await asyncio.gather(*map(roll_back, replicas))
    assert sorted(ids(reports[0]["undone"] + reports[1]["undone"])) == sorted(made)
    assert [each["amount"] for each in shop.sent("take")] == list(range(60))[::-1]


async def test_another_replica_takes_over_from_one_that_stalls(start, redis_store, shop, api, clock, monkeypatch):
    monkeypatch.setattr(rollback_lease, "LEASE_SECONDS", 1000)  # So that only the test's clock ends it.
    first, second = [await start(*TOOLS, store=redis_store) for _ in range(2)]
    older, caught = await write(first, "add", amount=1), await write(first, "add", amount=2)
    shop.holds("take")
    stalled = asyncio.create_task(first.runs("POST", "/r/rollback"))
    await until(lambda: shop.sent("take"))
    clock.advance(1001)

    report = await roll_back(second)
    assert (ids(report["undone"]), ids(report["cannot_undo"])) == ([older], [caught])
    api.release()
    assert (await stalled).status_code == 409
    assert (shop.total, len(shop.sent("take"))) == (0, 2)
    assert (await roll_back(second))["complete"]


async def test_after_kill_9_it_goes_on_and_sends_no_undo_again(tmp_path, shop, api):
    def dies_after(name):
        api.next(f"/{name}", lambda request: (getattr(shop, name)(request), gate.process.kill(), DROP)[2])

    async def crashing(request):
        with pytest.raises(httpx.HTTPError):
            await request
        await gate.process.wait()
        await gate.restart()

    async with server_process(write_deployment(tmp_path, tools=TOOLS, upstreams={"api": {"url": api.url}})) as gate:
        oldest, caught = await write(gate, "add", amount=1), await write(gate, "add", amount=2)
        dies_after("put")
        await crashing(gate.call("put", {"sku": "a", "price": 10}, run="r"))
        dies_after("take")
        await crashing(roll_back(gate))
        report = await roll_back(gate)

    assert (ids(report["undone"]), ids(report["cannot_undo"])) == ([oldest], [caught])
    assert (shop.prices["a"], shop.total, len(shop.sent("put"))) == (1, 0, 2)


async def test_writes_that_are_no_longer_kept_are_reported(start, shop, clock):
    gate = await start(*TOOLS)
    await write(gate, "add", amount=1)
    for _ in range(2):
        clock.advance(20 * 86_400)
        await write(gate, "get", sku="a")
    report = await roll_back(gate)
    assert (report["undone"], reasons(report["cannot_undo"]), report["complete"]) == ([], ["expired"], False)


async def test_a_token_of_another_tenant_cannot_undo_a_write(start, shop):
    gate = await start(
        *TOOLS,
        tool(
            "add_for",
            "POST",
            "/add",
            effect="write",
            set={"tenant": "agent.claims.tenant"},
            input_schema=schema(amount=ANY, tenant=ANY),
            undo=TAKE,
        ),
    )
    ours, theirs = (Agent("alice", (), json.dumps({"tenant": name}).encode()) for name in ("ours", "theirs"))
    assert (await gate.gateway.call(Call(ours, Api("http"), "add_for", {"amount": 1}, "r"))).error is None

    async def asked_by(agent):
        return await gate.gateway.rollbacks.roll_back(Asker("alice", Api("http"), agent), "r", RollbackRequest())

    assert ([item.reason for item in (await asked_by(theirs)).cannot_undo], shop.total) == (["other_user"], 1)
    assert ((await asked_by(ours)).complete, shop.total) == (True, 0)


async def test_a_snapshot_is_stored_encrypted_before_sending_and_restored_unmasked(start, shop, api):
    secret, masks = "snapshot-canary", {"masks": [{"id": "hide", "agents": ["*"], "tools": ["*"], "fields": ["price"]}]}
    shop.prices["a"] = secret
    gate = await start(*TOOLS, policy=masks)
    shop.holds("put")
    writing = asyncio.create_task(write(gate, "put_unchecked", sku="a", price=10))
    await until(lambda: shop.sent("put"))
    stored = b"".join(path.read_bytes() for path in gate.state_folder.glob("state.db*"))
    assert b"\tvalues" in stored
    assert secret.encode() not in stored
    api.release()
    await writing

    await gate.restart()
    assert secret not in json.dumps(await roll_back(gate))
    assert shop.prices["a"] == secret


async def test_a_replica_without_the_key_says_so(start, redis_store, shop):
    first, second = [await start(*TOOLS, store=redis_store, token_key=letter * 64) for letter in "ab"]
    await write(first, "add", amount=1)
    assert reasons((await roll_back(second))["failed"]) == ["unreadable"]
    await second.reload(token_key=["b" * 64, "a" * 64])
    assert ((await roll_back(second))["complete"], shop.total) == (True, 0)


async def test_the_command_asks_about_each_undo_that_needs_approval(start, shop, callgate, monkeypatch):
    gate = await start(*TOOLS)
    await write(gate, "put", sku="a", price=10)
    await write(gate, "put", sku="a", price=20)
    hold = {"id": "hold", "decision": "require_approval", "tools": ["put"]}
    gate.write("policies/hold.json", {"rules": [hold]})
    assert not await gate.reload()
    monkeypatch.setenv("CALLGATE_URL", gate.url)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["admin"])

    async def answering(typed, *, terminal=True):
        keyboard = io.StringIO(typed)
        keyboard.isatty = lambda: terminal
        monkeypatch.setattr("sys.stdin", keyboard)
        return await callgate("runs", "rollback", "r")

    piped = await answering("y\n", terminal=False)
    assert (piped.status, shop.prices["a"], "callgate approvals approve ap_" in piped.out) == (1, 20, True)
    half = await answering("y\nn\n")
    assert (half.status, shop.prices["a"], '"price": 10' in half.out) == (1, 10, True)
    assert ((await answering("y\n")).status, shop.prices["a"]) == (0, 1)


@pytest.mark.parametrize(
    ("typed", "status", "price", "states"),
    [("y\ny\n", 0, 1, ["undone", "undone"]), ("y\n", 1, 10, ["undone", "stopped"])],
    ids=["both approved", "input ends at the second question"],
)
async def test_the_command_reports_once_on_all_that_it_undid(
    start, shop, callgate, monkeypatch, typed, status, price, states
):
    gate = await start(*TOOLS)
    await write(gate, "put", sku="a", price=10)
    await write(gate, "put", sku="a", price=20)
    gate.write("policies/hold.json", {"rules": [{"id": "hold", "decision": "require_approval", "tools": ["put"]}]})
    assert not await gate.reload()
    monkeypatch.setenv("CALLGATE_URL", gate.url)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["admin"])
    keyboard = io.StringIO(typed)
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)

    ran = await callgate("runs", "rollback", "r")

    rows = [words for words in map(str.split, ran.out.splitlines()) if words[1:3] == ["r", "put"]]
    assert (ran.status, shop.prices["a"], [row[3] for row in rows]) == (status, price, states)
    assert f"{states.count('undone')} undone, 0 left in place, 0 not reached." in ran.out


async def test_an_admin_rolls_back_from_the_command_line(start, shop, callgate, monkeypatch):
    gate = await start(*TOOLS)
    made = await write(gate, "put", sku="a", price=10)
    assert (
        await gate.admin("POST", "/runs/rollback", {"agent": "alice", "run": "r"}, who="approver")
    ).status_code == 403
    monkeypatch.setenv("CALLGATE_URL", gate.url)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["admin"])

    assert "1 would be undone" in (await callgate("runs", "rollback", "r", "--dry-run")).out
    shop.prices["a"] = 99
    stopped = await callgate("runs", "rollback", "r")
    assert (stopped.status, f"--skip {made}" in stopped.out) == (1, True)
    shop.prices["a"] = 10
    assert ((await callgate("runs", "rollback", "r")).status, shop.prices["a"]) == (0, 1)
    assert "put (undo)" in (await callgate("audit", "list", "--config", str(gate.config))).out
    assert {event["operator"] for event in gate.events() if event["action"] == "rollback_ended"} == {"admin"}


def with_checked_undo(expect, **check):
    """`add`, whose undo is a `refund` that is not idempotent and has a check of its own."""
    total = {"tool": "total", "within": 1}
    return (
        tool("total", "POST", effect="read"),
        tool(
            "add",
            "POST",
            effect="write",
            input_schema=schema(amount=ANY),
            undo=TAKE | {"tool": "refund"},
            verify=total | {"expect": "result.paid"},
        ),
        tool(
            "refund",
            "POST",
            "/take",
            effect="write",
            input_schema=schema(amount=ANY),
            verify=total | {"expect": expect, **check},
        ),
    )


async def test_an_undo_that_was_accepted_and_may_be_queued_is_not_sent_again(start, shop, api):
    api.always("/total", {"paid": True, "refunds": 0})
    gate = await start(*with_checked_undo("result.refunds > 0"))
    await write(gate, "add", amount=1)
    for _ in range(2):
        assert not (await roll_back(gate))["complete"]
    assert len(shop.sent("take")) == 1
    api.always("/total", {"paid": False, "refunds": 1})
    assert ((await roll_back(gate))["complete"], len(shop.sent("take"))) == (True, 1)


async def test_a_put_back_that_did_nothing_is_sent_again(start, shop, api):
    gate = await start(TOOLS[0], tool("put", "POST", effect="write", input_schema=PRICE, **CHECKED))
    await write(gate, "put", sku="a", price=10)
    api.next("/put", *[{}] * 5)
    assert reasons((await roll_back(gate))["failed"]) == ["invalid_output"]
    assert len(shop.sent("put")) == 1 + 4
    assert ((await roll_back(gate))["complete"], shop.prices["a"]) == (True, 1)


async def test_a_change_made_between_two_tries_of_an_undo_is_kept(start, shop, api):
    gate = await start(*TOOLS)
    await write(gate, "put", sku="a", price=10)
    api.next("/put", lambda _: shop.prices.update(a=99) or {})
    assert (reasons((await roll_back(gate))["failed"]), shop.prices["a"]) == (["conflict"], 99)


async def test_an_undo_outlasts_a_short_outage_under_one_key(start, shop, api):
    gate = await start(TOOLS[4], TOOLS[7] | {"idempotency_header": "Key"})
    await write(gate, "add", amount=1)
    api.next("/take", *[503] * 6)
    assert ((await roll_back(gate))["complete"], shop.total) == (True, 0)
    assert len({each.headers["Key"] for each in api.received[1:]}) == 1


async def test_a_check_for_conflicts_outlasts_a_short_outage(start, shop, api):
    gate = await start(*TOOLS)
    await write(gate, "put", sku="a", price=10)
    api.next("/get", *[503] * 9)
    assert ((await roll_back(gate))["complete"], shop.prices["a"]) == (True, 1)


async def test_an_undo_is_not_repeated_before_the_service_wants_it(start, shop, api):
    gate = await start(*TOOLS)
    await write(gate, "add", amount=1)
    api.next("/take", web.Response(status=429, headers={"Retry-After": "60"}))
    assert (reasons((await roll_back(gate))["failed"]), len(shop.sent("take"))) == (["upstream_failed"], 1)


async def test_a_check_that_held_before_a_lost_undo_does_not_prove_it(start, shop, api):
    api.always("/total", {"paid": True, "refunds": 1})
    gate = await start(*with_checked_undo("result.refunds > 0"))
    await write(gate, "add", amount=1)
    api.next("/take", DROP)
    assert reasons((await roll_back(gate))["failed"]) == ["in_doubt"]
    assert (reasons((await roll_back(gate))["cannot_undo"]), shop.total) == (["in_doubt"], 1)


async def test_a_lagging_read_does_not_prove_that_a_lost_undo_did_nothing(start, shop, api):
    api.always("/total", lambda _: 403 if shop.sent("take") else {"paid": True, "refunds": 0})
    gate = await start(*with_checked_undo("result.refunds > 0", conclusive=True))
    await write(gate, "add", amount=1)
    shop.loses_answer("take")
    assert reasons((await roll_back(gate))["failed"]) == ["in_doubt"]
    api.always("/total", {"paid": False, "refunds": 1})
    api.next("/total", *[{"paid": True, "refunds": 0}] * 3)
    assert ((await roll_back(gate))["complete"], shop.total) == (True, 0)


async def test_a_lagging_read_does_not_prove_that_a_lost_write_did_nothing(start, shop, api):
    keys = CHECKED | {"verify": CHECKED["verify"] | {"conclusive": True}}
    gate = await start(TOOLS[0], tool("put", "POST", effect="write", input_schema=PRICE, **keys))
    api.next("/get", {"price": 1, "version": 0}, 403, {"price": 1, "version": 0})
    shop.loses_answer("put")
    assert (await gate.error("put", {"sku": "a", "price": 10}, run="r"))["executed"] == "unknown"
    assert ((await roll_back(gate))["complete"], shop.prices["a"]) == (True, 1)


async def test_a_write_that_created_its_record_is_listed_and_passed_over(start, shop, api):
    gate = await start(*TOOLS)
    await write(gate, "add", amount=1)
    api.next("/get", 404)
    await write(gate, "put", sku="new", price=10)
    report = await roll_back(gate)
    assert (reasons(report["cannot_undo"]), shop.total) == (["no_undo"], 0)
    assert "before.price" in report["cannot_undo"][0]["message"]
    assert "not all undone" in report["next_step"]


async def test_it_says_what_is_in_its_way(start, shop):
    gate = await start(*TOOLS)
    await write(gate, "put", sku="a", price=10)
    assert (await gate.runs("POST", "/r/rollback", {"skip": ["nope"]})).status_code == 404
    await gate.admin("POST", "/halts", {"scope": "run", "name": "r", "agent": "alice"})
    assert (reasons((await roll_back(gate))["failed"]), shop.prices["a"]) == (["halted"], 10)


async def test_an_ended_run_with_nothing_left_to_spend_is_rolled_back_in_the_callers_trace(start, shop, api):
    limit = {"id": "one", "tools": ["put"], "per": "run", "calls": 1}
    gate = await start(*TOOLS, rules=[ALLOW_ALL, GRANT], policy={"limits": [limit]})
    (await gate.runs("POST", body={"id": "r", "budget": {"calls": 3}})).raise_for_status()
    await write(gate, "put", sku="a", price=10)
    assert await gate.outcome("get", {"sku": "a"}, run="r") == "budget_exceeded"
    await gate.runs("PATCH", "/r", {"status": "failed"})
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    assert (await gate.call("gate_rollback", run="r", headers=trace))["result"]["complete"]
    assert shop.prices["a"] == 1
    assert "a" * 32 in api.received[-1].headers["traceparent"]
    assert [
        step.get("undone") for step in (await gate.runs("GET", "/r")).json()["recent_steps"] if step["tool"] == "put"
    ] == [True]


async def test_a_new_replica_rolls_back_after_the_agents_key_is_replaced(start, redis_store, shop):
    await write(await start(*TOOLS, store=redis_store), "add", amount=1)
    later = await start(*TOOLS, store=redis_store, agents={"alice": {"key": "a-new-key-0123456789"}})
    report = (await later.admin("POST", "/runs/rollback", {"agent": "alice", "run": "r"})).json()
    assert (report["complete"], shop.total) == (True, 0)


def test_replicas_that_would_share_no_key_are_told_at_load(tmp_path):
    def errors(**settings):
        jwt = {"issuer": "https://idp.example", "public_url": "https://gate.example", "audience": "gate"}
        path = write_deployment(tmp_path, tools=TOOLS, store="redis://127.0.0.1:1", jwt=jwt, **settings)
        return [str(problem) for problem in load_deployment(path).problems]

    assert "error: replicas need token_key" in errors(operators={})[0]
    assert errors() == errors(operators={}, token_key="a" * 64) == []


async def test_a_conflict_names_a_write_of_the_run_that_overlapped(start, shop, api, clock):
    gate = await start(*TOOLS)
    shop.holds("put")
    slow = asyncio.create_task(write(gate, "put", sku="a", price=10))
    await until(lambda: shop.sent("put"))
    quick = await write(gate, "put", sku="a", price=20)
    clock.advance(1)
    api.release()
    first = await slow
    assert first in (await roll_back(gate))["failed"][0]["message"]
    assert (ids((await roll_back(gate, skip=[quick]))["undone"]), shop.prices["a"]) == ([first], 1)
