"""The official conformance suite, run against the gateway with `fixture` behind it."""

import json
import re
from pathlib import Path

import pytest

from tests.conformance.fixture import ConformanceFixture
from tests.support.gateway import bearer
from tests.support.mcp_server import http_server

BASELINES = Path(__file__).parent / "baselines"
# The suite runs these too, but leaves them out of its exit status.
UNSCORED = {
    "2026-07-28": ["json-schema-2020-12", "http-header-validation", "http-custom-header-server-validation"],
    "2025-11-25": ["json-schema-2020-12"],
}


@pytest.fixture
def with_key(internals):
    """The suite cannot send a key, and the gateway serves nobody without one. So add it as each request arrives."""
    internals.add_to_mcp_requests("authorization", bearer("alice")["Authorization"])


def read_checks(folder):
    """Each scenario's checks, from folders named like `server-ping-2026-01-31T12-00-00-000Z`."""
    return {
        re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", path.parent.name)[1]: json.loads(path.read_text())
        for path in folder.glob("*/checks.json")
    }


@pytest.mark.parametrize("revision", UNSCORED)
async def test_every_tool_scenario_passes_through_the_gateway(node, start, with_key, tmp_path, revision):
    async with http_server(kind=ConformanceFixture) as server:
        # Unrelated scenarios repeat calls with no run id, and one of them adds a tool and expects to hear of it.
        upstream = {"mcp": {"url": server.url}, "prefix": "", "pin": False, "loop": False}
        gateway = await start(upstreams={"fixture": upstream})
        assert len(await gateway.tool_names()) == len(server.tools)
        status, output = await node.run(
            *node.command("conformance"),
            *("server", "--url", f"{gateway.url}/mcp", "--requirements", revision),
            *("--expected-failures", BASELINES / f"{revision}.yml", "--output-dir", tmp_path / "results"),
        )
        await gateway.stop()
    print(output)
    assert status == 0
    checks = read_checks(tmp_path / "results")
    about_tools = [name for name in checks if re.match("tools-|elicitation-|input-required-result-(?!non-tool)", name)]
    assert len(about_tools) >= 13
    for name in about_tools + UNSCORED[revision]:
        assert {check["status"] for check in checks[name]} - {"INFO"} == {"SUCCESS"}, checks[name]
    # Some scenarios take any answer for a pass, even a refusal.
    outcomes = {(record["tool"], record["outcome"]) for record in gateway.audit()}
    assert ("test_simple_text", "success") in outcomes
    assert ("test_error_handling", "tool_error") in outcomes
