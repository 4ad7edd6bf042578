"""The guard that docs/architecture.md shows is a real one."""

import re

from tests.support.gateway import tool
from tests.support.needs import ROOT


async def test_the_guard_in_the_docs_works(start, api, internals):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    assert len(source.splitlines()) < 30
    exec(source, module := {"__name__": "once_per_run"})
    internals.add_guard(module["OncePerRun"])
    gateway = await start(tool("launch", "POST", labels=["once"], retry={"attempts": 1}), tool("look"))
    api.next("/launch", 429)
    outcomes = [await gateway.outcome("launch", {"n": n}, run="r") for n in range(3)]
    assert outcomes == ["upstream_failed", "success", "denied"]
    assert await gateway.outcome("launch", run="another") == "success"
    assert [await gateway.outcome("launch", {"n": n}) for n in range(2)] == ["success"] * 2
    assert [await gateway.outcome("look", run="r") for _ in range(2)] == ["success"] * 2
