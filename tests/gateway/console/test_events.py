import json
import zlib

from callgate_gateway.store.protocol import GLOBAL
from tests.support.gateway import ALLOW_ALL, KEYS, tool
from tests.support.waiting import until

DENY = {"id": "no-pay", "decision": "deny", "tools": ["pay"]}


async def found(gateway, **query):
    return (await gateway.admin("GET", "/events", who="auditor", params=query)).raise_for_status().json()


async def test_events_are_filtered_and_paged_alike_everywhere(gateway, visitor, callgate, clock):
    for name in ("alice", "bob"):
        await gateway.admin("POST", "/halts", {"scope": "agent", "name": name, "reason": f"<b>Leak by {name}"})
        clock.advance(60)
    await gateway.admin("POST", "/halts", {"scope": "all"}, who="approver")
    first = await found(gateway, operator="admin", limit=1)
    second = await found(gateway, operator="admin", limit=1, cursor=first["next_cursor"])
    (newer,), (older,) = first["events"], second["events"]
    assert (newer["summary"], older["summary"]) == ("Halted the agent bob", "Halted the agent alice")
    assert second["next_cursor"] is None
    assert (await found(gateway, until=newer["time"]))["events"] == [older]
    assert (await found(gateway, since=newer["time"], topic="halts"))["events"] == [newer]
    assert (await found(gateway, search="LEAK BY A"))["events"] == [older]
    for query in ({"topic": "halt"}, {"since": "soon"}, {"since": "1m", "until": "1h"}, {"cursor": "\0"}):
        assert (await gateway.admin("GET", "/events", params=query)).status_code == 400
    assert (
        await callgate("events", "-c", gateway.config, "--operator", "admin", "--limit", "1", "--json")
    ).json == first
    assert "approver  Was not permitted to: halt" in (await callgate("events", "-c", gateway.config)).out
    web = await visitor(gateway, "auditor")
    page = (await web.get("/console/events?search=bob")).text
    assert "Reason: &lt;b&gt;Leak by bob" in page and "Leak by alice" not in page
    assert (await web.get("/console/events?since=soon")).status_code == 400


async def test_each_version_says_what_it_changed_even_while_stopped_and_shows_no_secret(start, api, callgate):
    gateway = await start(tool("read"), tool("pay", "POST"))
    gateway.write("policies/policy.json", {"rules": [DENY, ALLOW_ALL]})
    assert not await gateway.reload()
    await gateway.stop()
    settings, secrets = json.loads(gateway.config.read_text()), ["new-key-0123456789-abcdef", "tiny", "hunter2"]
    secrets.append("open-sesame")
    settings["audit"] = {"redact_patterns": [f"{secrets[3]}[0-9]+"]}
    settings["operators"]["approver"] = {"key": secrets[0], "role": "admin"}
    settings["upstreams"]["more"] = {"url": f"{api.url}/{secrets[2]}", "headers": {"X-Tenant": secrets[1]}}
    gateway.write("callgate.yaml", settings)
    gateway.write("policies/policy.json", {"rules": [DENY | {"decision": "require_approval"}, ALLOW_ALL]})
    await gateway.start()
    await gateway.restart()
    started, reloaded = (await found(gateway, topic="files"))["events"]
    assert (started["action"], started["detail"]["replaces"]) == ("started_changed", reloaded["detail"]["version"])
    added = {"file": "policies/policy.json", "at": "rules.no-pay", "change": "added", "before": None, "after": DENY}
    assert reloaded["detail"]["edits"] == [added]
    said = (await callgate("events", "-c", gateway.config)).out
    assert 'rules.no-pay.decision changed from "deny" to "require_approval"' in said
    assert 'operators.approver.role changed from "approver" to "admin"' in said
    assert "operators.approver.key changed (the value is not shown)" in said and "upstreams.more added" in said
    kept = zlib.decompress(await gateway.gateway.store.transact(GLOBAL, lambda txn: txn.get("files")))
    for secret in (*secrets, *KEYS.values()):
        assert secret.encode() not in kept + gateway.stored_bytes()


async def test_replicas_share_their_events_and_report_an_edit_once(start, redis_store, postgres):
    shared = {"store": redis_store, "audit": {"database": postgres.url(postgres.new_database())}}
    first = await start(tool("pay", "POST"), **shared)
    for _ in range(2):
        last = await start(tool("pay", "POST"), rules=[ALLOW_ALL, DENY], **shared)
    await last.admin("POST", "/halts", {"scope": "all"})

    async def both():
        return all([(await found(first, **query))["events"] for query in ({"operator": "admin"}, {"topic": "files"})])

    await until(both)
    assert [event["action"] for event in last.events()] == ["halt"]


async def test_a_run_says_how_it_ended_and_a_removed_operator_is_one_edit(gateway, visitor):
    await gateway.runs("POST", body={"id": "r"})
    await gateway.runs("PATCH", "/r", {"status": "cancelled"})
    assert not await gateway.reload(
        operators={name: {"key": KEYS[name], "role": name} for name in ("admin", "auditor")}
    )
    page = (await (await visitor(gateway, "auditor")).get("/console/events")).text
    assert "The run r of alice ended as cancelled" in page and "(agent)" in page
    (reloaded,) = (await found(gateway, topic="files"))["events"]
    assert [edit["at"] for edit in reloaded["detail"]["edits"]] == ["operators.approver"]
