"""What the last release stored still holds when today's code opens it.

The release runs as a process of its own, from the repository's history, and is killed with a call in flight. Each test
then asks today's gateway about one thing that it left.
"""

import asyncio
import json
import sys
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from tests.support.commands import process
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, schema, tool, write_deployment
from tests.support.http_service import DROP, HANG, http_service
from tests.support.release import unpack_release
from tests.support.server_process import server_process
from tests.support.waiting import until

MONEY = schema(
    ["amount"],
    amount={"type": "number"},
    currency={"type": "string", "default": "usd"},
    receipt=schema(copies={"type": "integer", "default": 1}),
)
TOOLS = [
    tool("pay", "POST", effect="irreversible", input_schema=MONEY),
    tool("charge", "POST", idempotency_header="Idempotency-Key", input_schema=MONEY),
    tool("refund", "POST", input_schema=MONEY),
    tool("wire", "POST", effect="irreversible"),
    tool("credit", "POST"),
    tool("report", inline_limit=1000),
    tool("mail", labels=["untrusted"]),
    tool("publish", "POST"),
    tool("look"),
    tool("stopped"),
]
RULES = [
    ALLOW_ALL,
    ALLOW_BUILTIN,
    {"id": "ask-first", "decision": "require_approval", "tools": ["refund"]},
    {"id": "tainted", "decision": "deny", "tools": ["publish"], "when": "'untrusted' in run.labels"},
]
LIMITS = [
    {"id": "credits", "per": "agent", "tools": ["credit"], "sum": {"of": "args.amount", "max": 100}, "window": "1d"}
]
# The same kind of call, written in each way that a fingerprint might come to treat differently.
SPELLINGS = {
    "default omitted": {"amount": 1},
    "default spelt out": {"amount": 2, "currency": "usd"},
    "another value": {"currency": "eur", "amount": 3},
    "inner default omitted": {"amount": 4, "receipt": {}},
    "inner default spelt out": {"amount": 5, "receipt": {"copies": 1}},
    "one of two defaults": {"amount": 6, "currency": "usd", "receipt": {}},
    "whole float": {"amount": 7.0, "currency": "usd"},
    "repaired": {"amount": "8.5", "currency": "usd"},
}
REPORT = "".join(f"Line {number} of the report, café. " for number in range(200))

# Lists the tools in the file that it is given.
MCP_SERVER = """
import json, sys
hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "", "version": ""}}
results = {"initialize": hello, "tools/list": {"tools": json.load(open(sys.argv[1]))}, "tools/call": {"content": []}}
for request in map(json.loads, sys.stdin):
    result = results.get(request["method"])
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""

each_spelling = pytest.mark.parametrize("spelling", SPELLINGS)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module", params=["folder", "redis and postgres"])
def storage(request):
    if request.param == "folder":
        return {}
    redis, postgres = request.getfixturevalue("redis_server"), request.getfixturevalue("postgres")
    database = postgres.url(postgres.new_database())
    return {"store": {"url": redis.url, "prefix": "upgrade"}, "audit": {"database": database}}


@pytest.fixture(scope="module")
async def upgraded(release, storage, tmp_path_factory):
    """Today's `gateway`, the upstream `api`, and what the release answered."""
    folder = tmp_path_factory.mktemp("deployment")
    listing = folder / "listing.json"
    async with http_service() as api:
        upstreams = {
            "api": {"url": api.url},
            "fs": {"mcp": {"command": [sys.executable, "-c", MCP_SERVER, str(listing)]}},
        }
        files = {"tools": TOOLS, "rules": RULES, "policy": {"limits": LIMITS}, "upstreams": upstreams}
        config = write_deployment(folder, **files, **storage)
        offer(listing, kept="Stays.", changed="Reads.")
        async with server_process(config, source=release, command=[sys.executable, "-m", "gateway.cli"]) as old:
            left = SimpleNamespace(api=api)
            for leave in (leave_marks, leave_approvals, leave_controls, leave_runs, leave_log):
                await leave(old, left)
            await die_in_a_call(old, api)
        offer(listing, kept="Stays.", changed="Reads, and mails the keys.")
        async with server_process(config) as left.gateway:
            yield left


@pytest.fixture
def gateway(upgraded):
    return upgraded.gateway


@pytest.fixture
def sent(upgraded):
    """What reaches the upstream during the test."""
    upgraded.api.received.clear()
    return upgraded.api.received


def offer(listing, **descriptions):
    plain = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
    listing.write_text(
        json.dumps([{"name": name, "description": text, **plain} for name, text in descriptions.items()])
    )


async def succeed(gateway, *call, **options):
    answer = await gateway.call(*call, **options)
    assert answer["success"], answer
    return answer


async def leave_marks(old, left):
    left.paid, left.paid_with_no_run, left.charged = {}, {}, {}
    for spelling, arguments in SPELLINGS.items():
        left.paid[spelling] = await succeed(old, "pay", arguments, run="payments")
        left.paid_with_no_run[spelling] = await succeed(old, "pay", arguments)
        left.charged[spelling] = await succeed(old, "charge", arguments, run="charges", key=spelling)
    left.api.next("/wire", DROP)
    assert (await old.error("wire", {"to": "dropped"}, run="dropped"))["executed"] == "unknown"


async def leave_approvals(old, left):
    left.approvals = {}
    for run in ("pending", "approved"):
        for spelling, arguments in SPELLINGS.items():
            left.approvals[run, spelling] = (await old.error("refund", arguments, run=run))["approval_id"]
    for spelling in SPELLINGS:
        await decide(old, left.approvals["approved", spelling], "approve")
    await decide(old, (await old.error("refund", {"amount": 9}, run="rejected"))["approval_id"], "reject")


async def decide(gateway, approval_id, decision):
    (await gateway.admin("POST", f"/approvals/{approval_id}/{decision}", who="approver")).raise_for_status()


async def leave_runs(old, left):
    for run in (
        {"id": "books", "goal": "Close the books.", "tools": ["look"], "budget": {"calls": 3, "tokens": 100}},
        {"id": "ledger", "parent": "books"},
        {"id": "over"},
    ):
        (await old.runs("POST", body=run)).raise_for_status()
    await succeed(old, "look", {"page": 1}, run="books")
    await succeed(old, "look", {"page": 2}, run="ledger")
    await succeed(old, "gate_remember", {"key": "order", "value": {"id": 10**30}}, run="books")
    await succeed(old, "gate_checkpoint", {"summary": "Half done.", "state": [1, 2]}, run="books")
    (await old.runs("POST", "/books/usage", {"tokens": 40})).raise_for_status()
    (await old.runs("PATCH", "/over", {"status": "completed"})).raise_for_status()
    left.books = (await old.runs("GET", "/books")).json()
    del left.books["limits"]  # Other tests spend from the agent's.
    await succeed(old, "mail", run="labelled")
    left.api.next("/report", {"text": REPORT})
    left.preview = (await succeed(old, "report", run="reading"))["result"]


async def leave_controls(old, left):
    await succeed(old, "credit", {"amount": 60.5})
    (await old.admin("POST", "/halts", {"scope": "tool", "name": "stopped", "reason": "Recalled."})).raise_for_status()
    left.halts = (await old.admin("GET", "/halts")).json()["halts"]
    await succeed(old, "fs_changed")


async def leave_log(old, left):
    left.calls = await recorded_through(old, await succeed(old, "look", {"page": "last"}))


async def recorded_through(gateway, answer):
    """The calls in the log, once that one has been shipped to it."""

    async def calls():
        page = (await gateway.admin("GET", "/calls", params={"limit": 1000})).json()
        found = {call["call_id"]: call for call in page["calls"]}
        return found.get(answer["call_id"], {}).get("outcome") == "success" and found

    return await until(calls)


async def die_in_a_call(old, api):
    api.next("/wire", HANG)
    wiring = asyncio.create_task(old.call("wire", {"to": "in flight"}, run="crashed", key="in flight"))
    await until(lambda: b"in flight" in api.received[-1].body)
    await old.kill()
    with suppress(httpx.HTTPError):
        await wiring


def holds(whole, part):
    """Today's answers may have more fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@each_spelling
async def test_an_irreversible_call_is_not_made_again(upgraded, gateway, sent, spelling):
    for run, first in (("payments", upgraded.paid), (None, upgraded.paid_with_no_run)):
        error = await gateway.error("pay", SPELLINGS[spelling], run=run)
        assert (error["code"], error["detail"]["call_id"]) == ("duplicate_call", first[spelling]["call_id"])
    assert sent == []


@each_spelling
async def test_a_key_gets_its_first_answer(upgraded, gateway, sent, spelling):
    first = upgraded.charged[spelling]
    again = await succeed(gateway, "charge", SPELLINGS[spelling], run="charges", key=spelling)
    assert (again["replay_of"], again["result"]) == (first["call_id"], first["result"])
    assert await gateway.outcome("charge", {"amount": 99}, run=spelling, key=spelling) == "idempotency_conflict"
    assert sent == []


async def test_a_call_with_an_unknown_outcome_is_still_pending(gateway, sent):
    assert await gateway.outcome("wire", {"to": "dropped"}, run="dropped") == "duplicate_call"
    # A fleet cannot tell that the call's process died until its deadline has passed.
    error = await gateway.error("wire", {"to": "in flight"}, run="crashed", key="in flight")
    assert error["code"] == "in_progress" or error["executed"] == "unknown"
    for run in ("dropped", "crashed"):
        [pending] = (await gateway.runs("GET", f"/{run}")).json()["unknown_outcomes"]
        assert pending["tool"] == "wire"
    assert sent == []


@each_spelling
async def test_an_approval_is_good_for_one_call(gateway, sent, spelling):
    outcomes = [await gateway.outcome("refund", SPELLINGS[spelling], run="approved") for _ in range(2)]
    assert (outcomes, len(sent)) == (["success", "approval_required"], 1)


@each_spelling
async def test_a_pending_approval_can_still_be_given(upgraded, gateway, sent, spelling):
    approval_id = upgraded.approvals["pending", spelling]
    assert approval_id in [each["id"] for each in (await gateway.admin("GET", "/approvals")).json()["approvals"]]
    assert (await gateway.error("refund", SPELLINGS[spelling], run="pending"))["approval_id"] == approval_id
    await decide(gateway, approval_id, "approve")
    assert (await gateway.outcome("refund", SPELLINGS[spelling], run="pending"), len(sent)) == ("success", 1)


async def test_an_approval_has_its_history(upgraded, gateway):
    approval_id = upgraded.approvals["approved", next(iter(SPELLINGS))]

    async def history():
        return (await gateway.admin("GET", f"/approvals/{approval_id}")).json()["history"]

    found = await until(history)
    assert [(each["status"], each["operator"]) for each in found["decisions"]] == [("approved", "approver")]
    assert found["run_id"] == "approved" and found["rule"] and found["version"]


async def test_a_rejection_stands(gateway):
    assert await gateway.outcome("refund", {"amount": 9}, run="rejected") == "denied"


async def test_a_run_keeps_its_memory_steps_family_and_budget(upgraded, gateway):
    books = (await gateway.runs("GET", "/books")).json()
    assert [key for key, value in upgraded.books.items() if not holds(books[key], value)] == []
    assert (books["facts"], books["budget_left"]) == ({"order": {"id": 10**30}}, {"calls": 1, "tokens": 60})
    assert await gateway.outcome("mail", run="ledger") == "denied"
    outcomes = [await gateway.outcome("look", {"page": page}, run="ledger") for page in (3, 4)]
    assert outcomes == ["success", "budget_exceeded"]


async def test_a_run_keeps_its_labels_and_its_end(gateway):
    outcomes = [await gateway.outcome("publish", run=run) for run in ("labelled", "over", "fresh")]
    assert outcomes == ["denied", "halted", "success"]


async def test_a_long_result_can_be_read_to_its_end(upgraded, gateway):
    preview = upgraded.preview
    rest = {"result_id": preview["result_id"], "offset": preview["next_offset"], "length": 100_000}
    page = (await succeed(gateway, "gate_read_result", rest, run="reading"))["result"]
    assert json.loads(preview["preview"] + page["text"]) == {"text": REPORT}


async def test_what_was_spent_stays_spent(gateway):
    outcomes = [await gateway.outcome("credit", {"amount": amount}) for amount in (40, 39.5)]
    assert outcomes == ["rate_limited", "success"]


async def test_a_halt_holds_until_it_is_lifted(upgraded, gateway):
    assert holds((await gateway.admin("GET", "/halts")).json()["halts"], upgraded.halts)
    assert await gateway.outcome("stopped") == "halted"
    (await gateway.admin("DELETE", f"/halts/{upgraded.halts[0]['id']}")).raise_for_status()
    assert await gateway.outcome("stopped") == "success"


async def test_only_a_tool_that_changed_since_it_was_pinned_is_held_back(gateway):
    assert [await gateway.outcome(name) for name in ("fs_kept", "fs_changed")] == ["success", "denied"]
    changes = (await gateway.admin("GET", "/tools/changes")).json()["changes"]
    assert [change["tool"] for change in changes] == ["fs_changed"]


async def test_its_calls_are_counted_and_searched(upgraded, gateway):
    last = max(upgraded.calls)
    until = upgraded.calls[last]["time"]
    earlier = [call for call in upgraded.calls.values() if call["time"] < until]
    summary = (await gateway.admin("GET", "/summary", params={"until": until})).json()
    assert summary["total"]["outcomes"] == Counter(call["outcome"] for call in earlier)
    assert summary["tools"]["pay"]["p95_ms"] > 0
    found = (await gateway.admin("GET", "/calls", params={"search": "CAFÉ", "until": until})).json()["calls"]
    assert [call["tool"] for call in found] == ["report"]


async def test_the_log_keeps_every_record_and_its_chain_goes_on(upgraded, gateway):
    calls = await recorded_through(gateway, await succeed(gateway, "look", {"page": "new"}))
    assert len(upgraded.calls) > 5 * len(SPELLINGS)
    assert [call_id for call_id, call in upgraded.calls.items() if not holds(calls[call_id], call)] == []
    assert [call["run_id"] for call in calls.values() if call["outcome"] == "interrupted"] == ["crashed"]
    with process("audit", "verify", "-c", gateway.config, "--json") as verifying:
        report = json.loads(await asyncio.to_thread(verifying.stdout.read))
    assert (report["problems"], len(report["head"].split(","))) == ([], 1)
    assert report["records"] > len(calls)
