"""The pages for an on-call engineer and an auditor: replicas, running calls, the log's integrity, and one agent."""

import asyncio
import html
import re

import apsw
import pytest

from callgate_gateway.api import replicas
from tests.gateway.console.test_pages import words
from tests.support.console import submit
from tests.support.gateway import ALLOW_ALL, tool
from tests.support.http_service import HANG
from tests.support.waiting import until


async def verified(web):
    assert (await submit(web, "/console/health/verify")).status_code == 303

    async def result():
        shown = await words(web, "/health")
        return "began this check" in shown and "no result yet" not in shown and shown

    return await until(result)


async def test_an_auditor_verifies_the_log_and_is_told_of_an_edit(gateway, visitor):
    await gateway.call("read", {"to": "ann"})
    web = await visitor(gateway, "auditor")
    assert "Nobody has verified" in await words(web, "/health")
    assert re.search(r"\d records verified.* auditor began this check", await verified(web))

    db = apsw.Connection(str(gateway.state_folder / "audit.db"))
    db.set_busy_timeout(30_000)
    db.execute("UPDATE records SET body = replace(body, 'ann', 'eve') WHERE kind = 'call'")
    db.close()
    shown = await verified(web)
    assert "has been changed or moved" in shown and "records verified" not in shown


async def test_a_running_call_is_listed_until_it_ends(gateway, api, visitor):
    api.next("/read", HANG)
    call = asyncio.create_task(gateway.call("read", {"page": 7}, run="slow"))
    await until(lambda: api.received)
    web = await visitor(gateway, "auditor")
    assert re.search("1 call running now .* read page: 7 alice slow", await words(web, "/health"))
    assert "Held or running 1" in await words(web, "/agent", name="alice")
    api.release()
    await call
    assert "0 calls running now" in await words(web, "/health")


@pytest.mark.redis
async def test_a_replica_tells_of_the_others_until_they_stop(start, redis_store, visitor, clock, monkeypatch):
    monkeypatch.setattr(replicas, "REPORT_SECONDS", 3600)
    monkeypatch.setattr(replicas, "_LEAVING_SECONDS", 30)
    one, other = await start(tool("read"), store=redis_store), await start(tool("more"), store=redis_store)
    web = await visitor(one, "auditor")

    async def both_listed():
        return "2 replicas" in await words(web, "/health")

    await until(both_listed)
    other.write("policies/policy.json", "{")
    assert await other.reload()
    await replicas.report(other.gateway)
    shown = await words(web, "/health")
    assert all(each in shown for each in ("2 versions of the files", "An edit was rejected"))

    clock.time += 60
    listed = (await one.admin("GET", "/replicas", who="auditor")).json()["replicas"]
    assert [each["silent"] for each in listed] == [False, True]
    await other.stop()
    assert "1 replica " in await words(web, "/health")


async def test_an_agents_page_counts_its_calls_and_each_figure_leads_to_them(start, api, visitor, clock):
    never = {"id": "never", "decision": "deny", "tools": ["drop"]}
    tools = tool("read", loop=False), tool("pay", "POST"), tool("drop", "DELETE")
    gateway = await start(*tools, rules=[ALLOW_ALL, never])
    await gateway.call("read")
    clock.time += 2 * 86_400
    api.next("/pay", 500)
    for number, name in enumerate(("read", "read", "read", "pay", "pay", "drop", "nothing")):
        await gateway.call(name, {"n": number})
    await gateway.call("pay", agent="bob")

    web = await visitor(gateway, "auditor")
    shown = await words(web, "/agent", name="alice")
    assert "Calls 7 Succeeded 4 Of those, writes 1 Held or running 0 Refused 2 Failed 1" in shown
    assert shown.index(" pay ") < shown.index(" read ")
    assert "Calls 8 " in await words(web, "/agent", name="alice", period="all")
    figures = re.findall(r'href="/console(/calls\?[^"]+)">(\d+)<', (await web.get("/console/agent?name=alice")).text)
    assert len(figures) == 10
    for address, figure in figures:
        assert len((await gateway.admin("GET", html.unescape(address))).json()["calls"]) == int(figure), address
