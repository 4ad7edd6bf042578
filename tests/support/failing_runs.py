"""Runs that go wrong, for the tests of their review."""

from tests.support.gateway import ALLOW_ALL, tool

TOOLS = (tool("read"), tool("flaky", "POST"), tool("wipe", "POST"))
RULES = (ALLOW_ALL, {"id": "never", "decision": "deny", "tools": ["wipe"]})


async def play(gateway, run, tools, status=None):
    for number, name in enumerate(tools):
        await gateway.call(name, {"n": number}, run=run)
    if status:
        await end(gateway, run, status)


async def end(gateway, run, status):
    assert (await gateway.runs("PATCH", f"/{run}", {"status": status})).status_code == 200


async def family(gateway, api):
    """Only the lowest runs make calls, and an outage at step 2 of `grandchild` fails those above it."""
    api.always("/flaky", 503)
    for run, parent in (("top", None), ("fine", "top"), ("child", "top"), ("grandchild", "child")):
        await gateway.runs("POST", body={"id": run, "parent": parent})
    await play(gateway, "fine", ["wipe"], "completed")
    await play(gateway, "grandchild", ["read", "flaky"], "failed")
    await end(gateway, "child", "failed")
    await end(gateway, "top", "failed")
