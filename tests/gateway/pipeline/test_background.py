"""Calls that outlast their callers, on both stores. On Redis the answer is fetched from a second replica."""

import asyncio

import pytest

from callgate_gateway.api.mcp import replies
from callgate_gateway.core.call import Agent
from callgate_gateway.pipeline import background
from callgate_gateway.runs import answers
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, bearer, tool
from tests.support.http_service import HANG
from tests.support.waiting import until

ASYNC = {"Prefer": "respond-async"}
TOOLS = (
    tool("send", "POST", effect="write"),
    tool("pay", "POST", effect="irreversible"),
    tool("look", labels=["web"]),
    tool("report", background=True),
    tool("build", "POST", effect="write", background=True),
)
SOON = {"after": "10ms"}
MASK = {"masks": [{"id": "pay", "agents": ["*"], "tools": ["*"], "fields": ["salary"]}]}


@pytest.fixture(params=["embedded", "redis"])
def pair(request, start):
    async def pair(*tools, **files):
        files = {"background": SOON, **files}
        if request.param == "embedded":
            return [await start(*tools or TOOLS, **files)] * 2
        store = request.getfixturevalue("redis_store")
        return [await start(*tools or TOOLS, store=store, **files) for _ in range(2)]

    return pair


def get(gateway, call_id, wait=0, agent="alice", **headers):
    return gateway.http.get(f"/v1/calls/{call_id}", params={"wait": wait}, headers=bearer(agent) | headers)


def held(api, path, answer):
    async def respond(_):
        await api.released.wait()
        return answer

    api.always(path, respond)


async def test_an_async_call_is_accepted_and_a_waiter_gets_its_answer(pair, api):
    one, two = await pair(policy=MASK)
    held(api, "/send", {"salary": 91000, "name": "Ada"})

    accepted = await one.post("send", headers=ASYNC, run="r")
    call_id = accepted.json()["call_id"]
    assert (accepted.status_code, accepted.headers["Location"]) == (202, f"/v1/calls/{call_id}")
    assert (await get(two, call_id)).json()["error"]["code"] == "in_progress"
    assert (await get(two, call_id, agent="bob")).status_code == 404
    waiter = asyncio.create_task(get(two, call_id, wait=30))
    await until(lambda: two.gateway.waiting.waiters)
    api.release()

    answer = (await waiter).json()
    assert (answer["call_id"], answer["run_id"], answer["result"]["name"]) == (call_id, "r", "Ada")
    assert "91000" not in str(answer)
    await one.drain()
    assert [record["outcome"] for record in one.audit()] == ["success"]


async def test_a_repeat_is_told_how_to_get_the_answer_until_it_has_it(pair, api):
    one, two = await pair()
    held(api, "/build", {"built": 7})

    call_id = (await one.call("build", run="r"))["call_id"]
    while_open = await two.error("build", run="r")
    api.release()
    await one.drain()
    missed = await two.error("build", run="r")
    fetched = await two.call("gate_wait", {"id": call_id}, run="r")

    assert (while_open["code"], missed["code"]) == ("in_progress", "duplicate_call")
    assert all(f'gate_wait with {{"id": "{call_id}"}}' in each["next_step"] for each in (while_open, missed))
    assert (fetched["result"], fetched["replay_of"], len(api.received)) == ({"built": 7}, call_id, 1)
    await two.call("build", run="r")
    await two.drain()
    assert len(api.received) == 2


@pytest.mark.parametrize("name", ["send", "pay"])
async def test_a_write_whose_caller_left_can_be_fetched(pair, api, name):
    one, two = await pair()
    held(api, f"/{name}", {"receipt": 5})
    first = asyncio.create_task(one.post(name, run="r"))
    await until(lambda: api.received)
    first.cancel()
    await until(lambda: all(each.has_left for each in one.gateway._callers.values()))
    api.release()
    await one.drain()

    call_id = (await two.error(name, run="r"))["detail"]["call_id"]

    assert (await get(two, call_id)).json()["result"] == {"receipt": 5}
    assert len(api.received) == 1


async def test_what_is_kept(pair, api, clock):
    one, two = await pair()
    api.next("/send", 404, {"text": "x" * answers.DELIVERED_BYTES})

    failed, large, read = await one.post("send"), await one.call("send", {"n": 2}), await one.call("look")

    again = await get(two, failed.json()["call_id"])
    assert (again.status_code, again.json()) == (failed.status_code, failed.json())
    assert "too large to keep" in (await get(two, large["call_id"])).json()["error"]["message"]
    assert (await get(two, read["call_id"])).status_code == 404
    assert (await get(two, large["call_id"], wait="soon")).status_code == 400
    assert (await one.post("nothing", headers=ASYNC)).status_code == 404
    assert await one.outcome("gate_wait", {"id": "abc"}) == "tool_error"


async def test_a_mask_or_deny_that_came_later_binds_a_kept_answer(start, api):
    gateway = await start(*TOOLS)
    api.always("/send", {"salary": 91000})
    call_id = (await gateway.call("send"))["call_id"]

    gateway.write("policies/policy.json", {"rules": [ALLOW_ALL], **MASK})
    await gateway.reload()
    masked = (await get(gateway, call_id)).json()
    gateway.write("policies/policy.json", {"rules": []})
    await gateway.reload()

    assert masked["success"] and "91000" not in str(masked)
    assert (await get(gateway, call_id)).json()["error"]["code"] == "denied"


async def test_an_answer_brings_its_labels_to_the_run_that_reads_it(start):
    no_mail = {**ALLOW_ALL, "id": "no", "decision": "deny", "tools": ["send"], "when": '"web" in run.labels'}
    gateway = await start(*TOOLS, rules=[ALLOW_ALL, no_mail])
    call_id = (await gateway.call("look", headers=ASYNC, run="first"))["call_id"]

    assert await gateway.outcome("gate_wait", {"id": call_id}, run="second") == "success"
    assert await gateway.outcome("send", run="second") == "denied"


async def test_a_fallbacks_answer_and_a_preview_are_kept(start, api):
    tools = tool("main", fallback="spare", retry={"attempts": 1}), tool("spare"), tool("long", inline_limit=10)
    gateway = await start(*tools, rules=[ALLOW_ALL, ALLOW_BUILTIN])
    api.always("/main", 503)

    ids = [(await gateway.call(name, headers=ASYNC))["call_id"] for name in ("main", "long")]
    replaced, cut = [(await get(gateway, call_id, wait=30)).json() for call_id in ids]

    assert replaced["answered_by"] == "spare"
    assert cut["result"]["result_id"] == ids[1]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_mcp_client_gets_a_slow_tools_result_from_gate_wait(start, api, mode):
    gateway = await start(*TOOLS, background=SOON)
    held(api, "/report", {"rows": 3})
    async with gateway.mcp(mode=mode) as client:
        told = (await client.call_tool("report")).meta["dev.callgate/error"]
        repeat = (await client.call_tool("report")).meta["dev.callgate/error"]
        polls = [await client.call_tool("gate_wait", {"id": told["detail"]["call_id"], "seconds": 0}) for _ in range(6)]
        api.release()
        result = await client.call_tool("gate_wait", {"id": told["detail"]["call_id"]})

    assert (told["code"], told["executed"], repeat["detail"]) == ("in_progress", "unknown", told["detail"])
    assert {each.meta["dev.callgate/error"]["code"] for each in polls} == {"in_progress"}
    assert (result.structured_content, len(api.received)) == ({"rows": 3}, 1)


async def test_gate_wait_comes_with_a_background_tool_unless_it_is_denied(start):
    looking = {"id": "look", "decision": "allow", "agents": ["bob"], "tools": ["look"]}
    rules = [ALLOW_ALL | {"agents": ["alice"]}, looking]
    gateway = await start(*TOOLS, rules=rules)
    assert "gate_wait" in await gateway.tool_names("alice")
    assert await gateway.tool_names("bob") == ["look"]
    assert await gateway.outcome("report") == "success"
    assert [gateway.gateway.snapshots.snapshot.tools[name].settings.timeout for name in ("look", "report")] == [
        30,
        3600,
    ]

    gateway.write("policies/policy.json", {"rules": [*rules, {"id": "no", "decision": "deny", "tools": ["gate_wait"]}]})
    await gateway.reload()
    assert "gate_wait" not in await gateway.tool_names("alice")


async def test_each_agent_has_a_cap(start, api):
    gateway = await start(*TOOLS, background={"max_calls": 2})
    api.always("/send", HANG)

    mine = [(await gateway.post("send", {"n": n}, headers=ASYNC)).status_code for n in range(3)]
    assert (mine, (await gateway.post("send", headers=ASYNC, agent="bob")).status_code) == ([202, 202, 429], 202)
    api.release()
    await gateway.drain()
    assert (await gateway.post("send", {"n": 3}, headers=ASYNC)).status_code == 202


async def test_stopping_lets_a_background_call_end_and_keeps_its_answer(start, api):
    gateway = await start(*TOOLS)
    held(api, "/send", {"receipt": 5})
    call_id = (await gateway.call("send", headers=ASYNC))["call_id"]

    async def release_when_stopping(old=gateway.gateway):
        await until(lambda: old.stopping)
        api.release()

    releasing = asyncio.create_task(release_when_stopping())
    await gateway.restart()
    await releasing

    assert (await get(gateway, call_id)).json()["result"] == {"receipt": 5}


async def test_a_call_whose_replica_shows_no_life_is_unknown(start, api, redis_store, clock):
    one, two = [await start(*TOOLS, store=redis_store) for _ in range(2)]
    api.always("/send", HANG)
    call_id = (await one.call("send", headers=ASYNC))["call_id"]

    clock.advance(10 * answers.ALIVE_SECONDS)

    error = (await get(two, call_id)).json()["error"]
    assert (error["code"], error["executed"]) == ("upstream_failed", "unknown")


async def test_heartbeats_keep_a_call_open_and_carry_a_cancel(start, api, redis_store, clock, monkeypatch):
    monkeypatch.setattr(background, "HEARTBEAT_SECONDS", 0.01)
    one, two = [await start(*TOOLS, store=redis_store) for _ in range(2)]
    api.always("/look", HANG)
    call_id = (await one.call("look", headers=ASYNC))["call_id"]
    clock.advance(answers.ALIVE_SECONDS + 1)

    async def is_open():
        return (await get(two, call_id)).json()["error"]["code"] == "in_progress"

    await until(is_open)
    await two.gateway.background.cancel(Agent("alice"), call_id)
    await one.drain()
    assert [record["outcome"] for record in one.audit()] == ["interrupted"]


async def test_a_silent_tool_gets_rising_progress(start, api, monkeypatch):
    monkeypatch.setattr(replies, "PING_SECONDS", 0.01)
    gateway, heard = await start(*TOOLS), []
    api.always("/send", HANG)

    async def hear(progress, total, message):
        heard.append(progress)
        if len(heard) == 3:
            api.release()

    async with gateway.mcp() as client:
        assert not (await client.call_tool("send", progress_callback=hear)).is_error

    assert heard[0] < heard[1] < heard[2] < 1


async def test_status_lists_open_background_calls(pair, api):
    one, two = await pair(rules=[ALLOW_ALL, ALLOW_BUILTIN])
    api.always("/report", HANG)
    api.always("/build", HANG)
    ids = [(await one.call(name, run="r"))["call_id"] for name in ("report", "build")]

    async def listed():
        return [each["call_id"] for each in (await two.call("gate_status", run="r"))["result"]["open_calls"]]

    assert await listed() == ids
    api.release()
    await one.drain()
    assert await listed() == []


async def test_a_background_tools_quick_answer_is_kept_as_any_that_was_delivered(start, api, clock):
    gateway = await start(*TOOLS, background={"after": "5m"})
    call_id = (await gateway.call("report"))["call_id"]
    assert (await get(gateway, call_id)).json()["success"]

    clock.advance(answers.DELIVERED_SECONDS + 1)

    assert (await get(gateway, call_id)).status_code == 404


async def test_only_a_slow_writes_large_answer_is_kept_once_delivered(start, api, clock):
    gateway, large = await start(*TOOLS), {"text": "x" * answers.QUICK_BYTES}

    async def slowly(_):
        clock.advance(answers.QUICK_SECONDS + 1)
        return large

    api.always("/send", slowly)
    slow = await gateway.call("send")

    assert (await get(gateway, slow["call_id"])).json()["result"] == large


async def test_a_write_that_went_to_the_background_is_not_held_for_the_approval_of_its_before(start, api):
    rules = [ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["look"]}]
    gateway = await start(tool("look"), tool("send", "POST", before={"tool": "look"}), rules=rules)
    call_id = (await gateway.call("send", headers={"Prefer": "respond-async, wait=300"}))["call_id"]

    error = (await get(gateway, call_id, wait=30)).json()["error"]
    await gateway.admin("POST", f"/approvals/{error['approval_id']}/approve")
    await gateway.drain()

    assert (error["code"], api.received) == ("approval_required", [])
