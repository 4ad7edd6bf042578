import pytest

from tests.support.gateway import tool

CALLS = [("read", "alice", "r1"), ("read", "alice", "r2"), ("read", "bob", "r1"), ("other", "bob", "r1")]


@pytest.fixture
async def gateway(start, api):
    other = {**tool("other", alternatives=["read"]), "upstream": "second"}
    return await start(tool("read"), other, upstreams={"second": {"url": api.url}})


@pytest.mark.parametrize(
    ("halt", "stopped"),
    [
        ({"scope": "all"}, [True, True, True, True]),
        ({"scope": "agent", "name": "alice"}, [True, True, False, False]),
        ({"scope": "tool", "name": "read"}, [True, True, True, False]),
        ({"scope": "upstream", "name": "second"}, [False, False, False, True]),
        ({"scope": "run", "name": "r1", "agent": "alice"}, [True, False, False, False]),
    ],
)
async def test_a_halt_stops_what_it_names_through_a_restart_until_it_is_lifted(gateway, halt, stopped):
    async def halted():
        return [await gateway.outcome(name, agent=agent, run=run) == "halted" for name, agent, run in CALLS]

    halt_id = (await gateway.admin("POST", "/halts", halt)).json()["id"]
    assert await halted() == stopped
    await gateway.restart()
    assert await halted() == stopped
    await gateway.admin("DELETE", f"/halts/{halt_id}")
    assert await halted() == [False] * 4
    assert [(event["operator"], event["action"]) for event in gateway.events()] == [
        ("admin", "halt"),
        ("admin", "resume"),
    ]


async def test_a_halt_stops_the_next_retry(gateway, api):
    async def fail_and_halt(_):
        await gateway.admin("POST", "/halts", {"scope": "all", "reason": "Incident."})
        return 503

    api.always("/read", fail_and_halt)
    error = await gateway.error("read")
    assert (error["code"], error["executed"], len(api.received)) == ("halted", "unknown", 1)
    assert error["message"].endswith("Incident.")


async def test_a_halted_tool_is_not_offered(gateway, api):
    await gateway.admin("POST", "/halts", {"scope": "tool", "name": "read"})
    api.next("/other", 404)
    assert (await gateway.error("other"))["alternatives"] == []


@pytest.mark.parametrize(
    ("halt", "who", "status"),
    [
        ({"scope": "tool", "name": "raed"}, "admin", 404),
        ({"scope": "tool"}, "admin", 400),
        ({"scope": "run", "name": "r1"}, "admin", 400),
        ({"scope": "everything"}, "admin", 400),
        ({"scope": "all"}, "approver", 403),
        ({"scope": "all"}, "alice", 401),
    ],
)
async def test_a_halt_that_is_misspelt_or_not_an_admins_is_refused(gateway, halt, who, status):
    assert (await gateway.admin("POST", "/halts", halt, who=who)).status_code == status
    assert await gateway.outcome("read") == "success"
