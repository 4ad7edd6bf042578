"""The official conformance suite, run against the gateway with `fixture` behind it."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.conformance.fixture import ConformanceFixture
from tests.support.gateway import ALLOW_ALL, bearer
from tests.support.mcp_server import http_server

REQUIREMENTS = Path(__file__).parent / "node_modules/@modelcontextprotocol/conformance/requirements"
REQUIRED = {"2026-07-28": 37, "2025-11-25": 30}
OFFERINGS = {"id": "offerings", "decision": "allow", "agents": ["*"], "resources": ["*"], "prompts": ["*"]}
# The suite runs these too, but leaves them out of its exit status.
UNSCORED = {
    "2026-07-28": ["json-schema-2020-12", "http-header-validation", "http-custom-header-server-validation"],
    "2025-11-25": ["json-schema-2020-12", "server-session-lifecycle"],
}
# These checks listen to a stream for only a second or so, which a busy machine may miss. The suite is then run again.
TIMED = re.compile(r"sep-2575-.*(subscription|notification|stream|log)")
NEED_A_MODERN_SERVER = {
    # A legacy server learns capabilities once for a session, and not with each request.
    "sep-2575-server-rejects-undeclared-capability",
    "sep-2575-missing-capability-http-400",
    "sep-2322-respect-client-capabilities",
    # Its questions have no names, and these expect particular ones.
    "sep-2322-elicitation-incomplete",
    "sep-2322-ignore-unexpected-params",
    # These expect an exact number of rounds. Once it has asked for roots, a round for them comes before each call.
    "sep-2322-request-state-complete",
    "sep-2322-multiple-inputs-incomplete",
    "sep-2322-multi-round-r3",
    "sep-2322-non-tool-complete",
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


def required_in(revision):
    return yaml.safe_load((REQUIREMENTS / f"{revision}.yaml").read_text())["server"]


async def run_suite(node, gateway, revision, folder):
    """The exit status, and what did not pass of the checks that count: their ids, each with its reason."""
    status, output = await node.run(
        *node.command("conformance"),
        *("server", "--url", f"{gateway.url}/mcp", "--requirements", revision, "--output-dir", folder),
    )
    print(output)
    checks, required = read_checks(folder), required_in(revision)
    assert len(required) == REQUIRED[revision]
    assert all({check["status"] for check in checks[name]} - {"INFO"} for name in required + UNSCORED[revision])
    counted = (check for name in required + UNSCORED[revision] for check in checks[name])
    return status, {
        each["id"]: each.get("errorMessage") for each in counted if each["status"] not in ("SUCCESS", "INFO")
    }


@pytest.mark.parametrize("generation", ["modern", "legacy"])
@pytest.mark.parametrize("revision", REQUIRED)
async def test_the_required_scenarios_pass_through_the_gateway(node, start, with_key, tmp_path, revision, generation):
    expected = NEED_A_MODERN_SERVER if (revision, generation) == ("2026-07-28", "legacy") else set()
    for attempt in range(5):
        async with http_server(generation == "legacy", kind=ConformanceFixture) as server:
            # Unrelated scenarios repeat calls with no run id, and some add a tool or prompt and expect to hear of it.
            upstream = {"mcp": {"url": server.url}, "prefix": "", "pin": False, "loop": False}
            gateway = await start(upstreams={"fixture": upstream}, rules=[ALLOW_ALL, OFFERINGS])
            assert len(await gateway.tool_names()) == len(server.tools)
            status, flawed = await run_suite(node, gateway, revision, tmp_path / f"results-{attempt}")
            await gateway.stop()
        if not any(map(TIMED.search, flawed)):
            break
    assert flawed.keys() == expected, flawed
    assert status == (1 if expected else 0)
    # Some scenarios take any answer for a pass, even a refusal.
    outcomes = {(record["tool"], record["outcome"]) for record in gateway.audit()}
    assert ("test_simple_text", "success") in outcomes
    assert ("test_error_handling", "tool_error") in outcomes
