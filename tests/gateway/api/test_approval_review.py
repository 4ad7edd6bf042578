"""A team decides requests, and each of the console, the admin API and the command line says the same."""

import asyncio
import html
import re
from types import SimpleNamespace

import httpx
import pytest
import typer

from tests.support.console import submit
from tests.support.gateway import ALLOW_ALL, KEYS, NO_TLS, tool
from tests.support.http_service import HANG
from tests.support.waiting import until

HOLD = {"id": "hold", "decision": "require_approval", "tools": ["pay", "wire"]}
TOOLS = [tool("pay", "POST"), tool("wire", "POST")]
FIVE = {"amount": 5}


@pytest.fixture
async def gateway(start, callgate, monkeypatch):
    running = await start(*TOOLS, rules=[ALLOW_ALL, HOLD])
    monkeypatch.setenv("CALLGATE_URL", running.url)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["admin"])
    return running


@pytest.fixture
async def web(gateway):
    async with httpx.AsyncClient(base_url=gateway.url, verify=NO_TLS, trust_env=False, timeout=30) as client:
        await client.post("/console/sign-in", data={"key": KEYS["admin"]})
        yield client


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page.text)).split())


async def ask(gateway, arguments=FIVE, name="pay", **options):
    return (await gateway.error(name, arguments, **{"run": "r", **options}))["approval_id"]


async def decide(gateway, approval_id, action, who="approver", **body):
    return await gateway.admin("POST", f"/approvals/{approval_id}/{action}", body, who=who)


async def pending(gateway, **params):
    return (await gateway.admin("GET", "/approvals", params=params)).json()["approvals"]


async def test_the_second_approver_is_told_who_decided_and_whether_the_call_ran(gateway, web, callgate, clock):
    approval_id = await ask(gateway)
    await decide(gateway, approval_id, "approve")
    for call in ("has not been made", "has been made"):
        told = f"already approved, by approver. The call {call}."
        late = await submit(web, f"/console/approvals/{approval_id}/reject", shown="pending", reason="My own words.")
        assert late.status_code == 409 and told in words(late) and "My own words." in late.text
        assert told in (await decide(gateway, approval_id, "reject", "admin", shown="pending")).text
        assert (await callgate("approvals", "approve", approval_id)).failed_with(told)
        await gateway.call("pay", FIVE, run="r")
    clock.advance(30 * 86_400)
    assert told in (await decide(gateway, approval_id, "reject")).text


async def test_taking_an_approval_back_names_whose_it_was(gateway, callgate):
    approval_id = await ask(gateway)
    await decide(gateway, approval_id, "approve")
    assert "approver had approved it" in (await callgate("approvals", "reject", approval_id)).out
    assert await gateway.outcome("pay", FIVE, run="r") == "denied"


async def test_a_used_approval_keeps_its_history(gateway, web, callgate, clock):
    approval_id = await ask(gateway)
    await decide(gateway, approval_id, "approve", reason="Checked the order.")
    await ask(gateway, {"note": approval_id})
    used = (await gateway.call("pay", FIVE, run="r"))["call_id"]
    version = gateway.audit()[0]["version"]
    gateway.write("policies/policy.json", {"rules": [ALLOW_ALL]})
    await gateway.reload()
    clock.advance(90 * 86_400)
    await web.post("/console/sign-in", data={"key": KEYS["auditor"]})

    history = (await gateway.admin("GET", f"/approvals/{approval_id}", who="auditor")).json()["history"]
    assert [history[name] for name in ("status", "rule", "version", "arguments")] == ["used", "hold", version, FIVE]
    assert [call["call_id"] for call in history["calls"]] == [used]
    pages = [(await web.get(f"/console/{path}")).text for path in (f"approvals/{approval_id}", f"calls/{used}")]
    for text in (*pages, (await callgate("approvals", "show", approval_id)).out):
        assert all(fact in text for fact in ("approver", "Checked the order.", "hold", version, used))
    assert (await callgate("approvals", "show", "ap_00")).failed_with("The log has no approval")


async def test_a_call_that_is_still_running_has_used_its_approval(gateway, api):
    approval_id = await ask(gateway)
    await decide(gateway, approval_id, "approve")
    api.next("/pay", HANG)
    call = asyncio.create_task(gateway.call("pay", FIVE, run="r"))
    await until(lambda: api.received)
    history = (await gateway.admin("GET", f"/approvals/{approval_id}")).json()["history"]
    api.release()
    await call
    assert (history["status"], history["calls"][0]["outcome"]) == ("used", "running")


async def test_an_auditor_cannot_reject_many(gateway):
    refused = await gateway.admin("POST", "/approvals/reject", {"ids": [await ask(gateway)]}, who="auditor")
    assert (refused.status_code, len(await pending(gateway))) == (403, 1)


async def test_a_request_that_nobody_decided_is_shown_as_expired(gateway, clock):
    approval_id = await ask(gateway)
    clock.advance(86_401)
    assert await pending(gateway) == []
    assert (await gateway.admin("GET", f"/approvals/{approval_id}")).json()["history"]["status"] == "expired"


async def halt(gateway):
    await gateway.admin("POST", "/halts", {"scope": "agent", "name": "alice", "reason": "Leak"})


async def remove(gateway):
    gateway.write("tools/tools.json", TOOLS[1:])
    gateway.write("policies/policy.json", {"rules": [ALLOW_ALL]})
    assert not await gateway.reload()


async def cancel(gateway):
    (await gateway.runs("PATCH", "/r", {"status": "cancelled"})).raise_for_status()


async def redefine(gateway):
    gateway.write("tools/tools.json", [tool("pay", "POST", "/pay-twice"), TOOLS[1]])
    assert not await gateway.reload()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (halt, 'admin has halted the agent alice ("Leak")'),
        (remove, "pay is not offered now"),
        (cancel, "ended as cancelled"),
        (redefine, "pay has changed"),
    ],
)
async def test_an_approver_is_warned_before_deciding(gateway, web, callgate, change, said):
    await gateway.runs("POST", body={"id": "r"})
    approval_id = await ask(gateway)
    [before] = await pending(gateway)
    assert before["warnings"] == []
    await change(gateway)
    [after] = await pending(gateway)
    assert said in after["warnings"][0]["message"]
    assert said in words(await web.get("/console/approvals")) and said in (await callgate("approvals", "list")).out

    path = f"/console/approvals/{approval_id}/approve"
    assert (await submit(web, path, shown=before["state"])).status_code == 409
    banner = words(await web.get((await submit(web, path, shown=after["state"])).headers["location"]))
    assert "cannot be made now" in banner and said in banner and "can now make" not in banner
    assert f"Approved pay for alice in the run r ({approval_id})" in banner
    assert await gateway.outcome("pay", FIVE, run="r") != "success"


@pytest.mark.parametrize(("agrees", "left"), [(False, 1), (True, 0)])
async def test_a_terminal_asks_before_approving_what_cannot_run(gateway, callgate, monkeypatch, agrees, left):
    approval_id = await ask(gateway)
    await halt(gateway)
    monkeypatch.setattr(
        "callgate_gateway.cli.approvals.sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True))
    )
    asked = []

    def confirm(question, abort):
        asked.append(question)
        if abort and not agrees:
            raise typer.Abort

    monkeypatch.setattr(typer, "confirm", confirm)
    assert "has halted" in (await callgate("approvals", "approve", approval_id)).out
    assert (asked, len(await pending(gateway))) == (["Approve anyway?"], left)


async def test_a_reason_reaches_the_agent_whole_or_is_refused(gateway, web, callgate):
    approval_id, reason = await ask(gateway), "word " * 399 + "last."
    refused = await submit(web, f"/console/approvals/{approval_id}/reject", reason=f"{reason}!")
    assert refused.status_code == 400 and f">{reason}!</textarea>" in refused.text and "has 2,001" in refused.text
    assert (await callgate("approvals", "reject", approval_id, "--reason", f"{reason}!")).failed_with("up to 2,000")
    assert (await decide(gateway, approval_id, "reject", reason=reason)).status_code == 200
    assert (await gateway.error("pay", FIVE, run="r"))["message"].endswith(reason)


async def test_the_same_call_in_another_run_is_pointed_out(gateway, web, callgate):
    await decide(gateway, await ask(gateway), "approve")
    first = (await gateway.call("pay", FIVE, run="r"))["call_id"]
    same, other = await ask(gateway, run="again", agent="bob"), await ask(gateway, {"amount": 6}, run="again")
    assert first in (await callgate("approvals", "show", same)).out
    pages = [words(await web.get(f"/console/approvals/{each}")) for each in (same, other)]
    assert ["has already succeeded" in page for page in pages] == [True, False]


async def test_rejecting_many_spares_approvals_other_tools_and_later_requests(gateway, web, callgate):
    ids = [await ask(gateway, {"amount": number}) for number in range(5)]
    wire = await ask(gateway, name="wire")
    await decide(gateway, ids[0], "approve")
    some = await callgate("approvals", "reject", *ids[:2], "--json")
    assert (some.status, some.json["rejected"], some.json["left"][0]["id"]) == (1, [ids[1]], ids[0])
    shown = re.search(r'name="all" value="(.*?)"', (await web.get("/console/approvals?tool=pay")).text)[1]
    later = await ask(gateway, {"amount": 99})
    done = await submit(web, "/console/approvals/reject", tool="pay", all=shown)
    assert "Rejected 3 requests." in words(await web.get(done.headers["location"]))
    assert [each["id"] for each in await pending(gateway)] == [wire, later]
    assert "Rejected 1 request." in (await callgate("approvals", "reject", "--tool", "wire")).out
    assert [each["id"] for each in await pending(gateway)] == [later]
    assert await gateway.outcome("pay", {"amount": 0}, run="r") == "success"


async def test_deciding_and_skipping_keep_ones_place_in_a_long_queue(gateway, web):
    await ask(gateway, agent="bob")
    ids = [await ask(gateway, {"amount": number}) for number in range(30)]
    page = (await web.get(f"/console/approvals/{ids[26]}?agent=alice")).text
    assert "Page 2 of 2" in page and f'{ids[27]}?agent=alice">Skip' in page
    done = await submit(web, f"/console/approvals/{ids[27]}/approve", agent="alice", shown="pending")
    page = (await web.get(done.headers["location"])).text
    assert "Page 2 of 2" in page and f'{ids[28]}?agent=alice">Review the next' in page
    first = (await gateway.admin("GET", "/approvals", params={"agent": "alice", "limit": 27})).json()
    assert first["total"] == 29
    assert [each["id"] for each in await pending(gateway, agent="alice", cursor=first["next_cursor"])] == ids[28:]


async def test_every_replica_shows_that_a_caller_waits_until_it_leaves(start, redis_store):
    holder, other = [await start(*TOOLS, rules=[ALLOW_ALL, HOLD], store=redis_store) for _ in range(2)]

    async def is_waiting():
        return (await pending(other))[0]["caller_waits_until"] is not None

    async def has_left():
        return not await is_waiting()

    await ask(holder)
    assert await has_left()
    call = asyncio.create_task(holder.call("pay", FIVE, run="r", headers={"Prefer": "wait=30"}))
    await until(is_waiting)
    call.cancel()
    await until(has_left)


async def test_a_paused_run_is_pointed_out_and_so_is_its_spent_budget(gateway, callgate):
    pause = {"id": "stuck", "agents": ["alice"], "failures": 1}
    gateway.write("policies/policy.json", {"rules": [ALLOW_ALL, HOLD | {"tools": ["pay"]}], "pauses": [pause]})
    assert not await gateway.reload()
    await gateway.runs("POST", body={"id": "r", "budget": {"calls": 1}})
    await ask(gateway)
    for amount in (1, 2):
        await gateway.outcome("wire", {"amount": amount}, run="r")
    assert [each["code"] for each in (await pending(gateway))[0]["warnings"]] == ["run_paused"]
    assert "no calls left" in (await callgate("resume", "--run", "r")).err
    assert not (await callgate("resume", "--run", "r", "--renew")).err
    assert (await pending(gateway))[0]["warnings"] == []
