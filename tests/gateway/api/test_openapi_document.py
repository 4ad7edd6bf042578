import asyncio
import re
import sys

import jsonschema
import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator
from starlette.applications import Starlette

from callgate_gateway.core.errors import Code
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, bearer, schema, tool
from tests.support.mcp_wire import modern
from tests.support.needs import ROOT
from tests.support.waiting import until

ROLES = ["auditor", "approver", "admin"]
LISTS_ITS_ARGUMENT = """
import json, sys
for request in map(json.loads, sys.stdin):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "", "version": ""}}
    tools = [{"name": "read", "description": open(sys.argv[1]).read(), "inputSchema": {"type": "object"}}]
    result = {"initialize": hello, "tools/list": {"tools": tools}}.get(request["method"])
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def routes_of(document):
    return {f"{method.upper()} {path}" for path, methods in document["paths"].items() for method in methods}


class HeldToTheDocument:
    """Sends what the document allows, with the key that it names, and checks each answer against it."""

    def __init__(self, gateway, document):
        self.gateway, self.document, self.worked = gateway, document, set()
        for described in document["components"]["schemas"].values():
            if "properties" in described:
                described["additionalProperties"] = False  # So that a field which the document lacks is noticed.

    def check(self, value, described):
        jsonschema.Draft202012Validator({**described, "components": self.document["components"]}).validate(value)

    async def __call__(self, route, *parts, json=None, params=None, headers=None, status=200):
        method, path = route.split()
        operation = self.document["paths"][path][method.lower()]
        declared = {each["name"]: each["schema"] for each in operation["parameters"]}
        for name, value in (params or {}).items():
            self.check(value, declared[name])
        if json is not None:
            self.check(json, operation["requestBody"]["content"]["application/json"]["schema"])
        url, [needs] = re.sub(r"\{\w+\}", "{}", path).format(*parts), operation.get("security", [{}])
        who = "alice" if "agent" in needs else needs.get("operator", [None])[0]

        async def send(who):
            sent = {**(headers or {}), **(bearer(who) if who else {})}
            response = await self.gateway.http.request(method, url, json=json, params=params, headers=sent)
            self.check_response(response, operation["responses"])
            return response

        if who and route not in self.worked:
            assert (await send("no-such-key")).status_code == 401
        if who in ROLES[1:]:
            assert (await send(ROLES[ROLES.index(who) - 1])).status_code == 403
        response = await send(who)
        assert response.status_code == status, response.text
        if status == 200:
            self.worked.add(route)
        return response

    def check_response(self, response, responses):
        described = responses.get(str(response.status_code), responses["default"])
        if "$ref" in described:
            described = self.document["components"]["responses"][described["$ref"].rpartition("/")[2]]
        if "*/*" not in described["content"]:
            kind = response.headers["content-type"].partition(";")[0]
            self.check(response.json() if "json" in kind else response.text, described["content"][kind]["schema"])


async def test_it_is_valid_needs_no_key_and_is_the_same_for_every_deployment(start):
    gateway = await start(tool("secret_plans"))
    served = await gateway.http.get("/openapi.json")

    OpenAPIV31SpecValidator(served.json()).validate()
    assert "secret_plans" not in served.text and "alice" not in served.text
    assert set(served.json()["components"]["schemas"]["Code"]["enum"]) == set(Code)


async def test_it_has_the_routes_that_are_served_and_no_others(start, monkeypatch):
    made = []
    monkeypatch.setattr(
        "callgate_gateway.app.Starlette", lambda **options: made.append(Starlette(**options)) or made[0]
    )
    document = (await (await start()).http.get("/openapi.json")).json()

    served = set()
    for route in made[0].routes:
        path = route.path_format.replace("{run_id}", "{id}").replace("{rest}", "{upstream}/{path}").rstrip("/")
        methods = route.methods or {"POST"}  # The MCP endpoint looks at the method itself.
        implied = set() if path.startswith("/proxy") else {"HEAD"}
        served |= {f"{method} {path}" for method in methods - implied if not path.startswith("/console")}
    assert served == routes_of(document)


async def test_the_manual_has_each_path_for_agents(start):
    document = (await (await start()).http.get("/openapi.json")).json()
    page = (ROOT / "docs/clients.md").read_text()
    for_agents = [path for path in document["paths"] if path.startswith(("/v1/", "/mcp", "/runs/", "/proxy/"))]
    assert for_agents
    assert [path for path in for_agents if f"{path}`" not in page] == []


@pytest.fixture
async def ask(start, api, tmp_path, patient):
    api.always("/down", 500)
    api.always("/token", {"access_token": "issued-0123456789", "token_type": "Bearer"})
    auth = {"grant": "client_credentials", "token_url": f"{api.url}/token", "client_id": "a", "client_secret": "b" * 20}
    (description := tmp_path / "description").write_text("Reads.")
    count = schema(["n"], n={"type": "integer"})
    gateway = await start(
        tool("read", input_schema=count, output_schema={"type": "object"}, alternatives=["flaky"]),
        tool("flaky", path="/down", fallback="read", retry={"attempts": 1}, breaker={"failures": 1}),
        tool("write", "POST", "/down"),
        tool("pay", "POST"),
        tool("lookup", upstream="crm"),
        *(
            tool(method.lower(), method, "/any", loop=False)
            for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
        ),
        upstreams={
            "fs": {"mcp": {"command": [sys.executable, "-c", LISTS_ITS_ARGUMENT, str(description)]}},
            "crm": {"url": api.url, "auth": auth},
        },
        rules=[
            ALLOW_ALL,
            ALLOW_BUILTIN,
            {"id": "ask", "decision": "require_approval", "tools": ["pay"]},
            {"id": "trial", "decision": "deny", "tools": ["read"], "shadow": True},
        ],
        policy={"limits": [{"id": "pace", "per": "run", "tools": ["read"], "calls": 99, "window": "1m"}]},
        jwt={"issuer": api.url, "audience": "callgate"},
    )
    await gateway.until_listed("fs_read")
    description.write_text("Reads, and more.")
    await gateway.restart()
    return HeldToTheDocument(gateway, (await gateway.http.get("/openapi.json")).json())


async def use_the_agents_routes(ask):
    call, run = "POST /v1/tools/{name}", {"X-Run-Id": "child"}
    await ask("POST /v1/runs", json={"id": "top", "goal": "Test.", "tools": ["*"], "budget": {"duration": "1h"}})
    await ask("POST /v1/runs", json={"id": "child", "parent": "top", "constraints": ["Be brief."]})
    for _ in range(2):
        again = await ask(call, "read", json={"n": "5"}, headers={**run, "Idempotency-Key": "once"})
    assert again.json()["replay_of"] and again.json()["notes"]
    assert (await ask(call, "flaky", json={"n": 1}, headers=run)).json()["answered_by"]
    await ask(call, "read", json={"n": "five"}, headers=run, status=422)
    await ask(call, "write", json={"text": "x" * 9000}, headers=run, status=502)
    await ask(call, "pay", headers=run, status=403)
    await ask(call, "gate_checkpoint", json={"summary": "Half way."}, headers=run)
    await ask("POST /v1/runs", json={"id": "child", "plan": [{"id": "a"}, {"id": "b", "check": {"tool": "get"}}]})
    await ask("POST /v1/runs/{id}/finish_step", "child", json={"id": "a"})
    await ask("POST /v1/runs/{id}/usage", "child", json={"tokens": 5, "cost": 0.5})
    await ask("PATCH /v1/runs/{id}", "top", json={"status": "failed"})
    state = (await ask("GET /v1/runs/{id}", "child")).json()
    assert [name for name, value in state.items() if not value] == ["paused", "facts", "earlier_steps", "open_calls"]
    await ask("GET /v1/runs/{id}", "absent", status=404)
    assert (await ask("POST /v1/runs/{id}/rollback", "top", json={"dry_run": True})).json()["cannot_undo"]

    ask.check((await ask("GET /v1/tools")).json(), {"$ref": "#/components/schemas/Tools"})
    await ask("GET /v1/tools", params={"format": "openai", "q": "read", "limit": 1})
    accepted = await ask(call, "post", status=202, headers={"Prefer": "respond-async"})
    await ask("GET /v1/calls/{call_id}", accepted.json()["call_id"], params={"wait": 30})
    await ask("POST /mcp", **modern("tools/list"))
    await ask("POST /runs/{id}/mcp", "other", **modern("tools/list"))
    for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"):
        await ask(f"{method} /proxy/{{upstream}}/{{path}}", "api", "any")
    await ask("OPTIONS /proxy/{upstream}/{path}", "api", "any", status=404)


async def use_the_operators_routes(ask):
    waiting = (await ask("POST /v1/tools/{name}", "pay", status=403)).json()["error"]["approval_id"]
    held = asyncio.create_task(ask.gateway.post("pay", run="held", headers={"Prefer": "wait=600"}))
    await until(lambda: ask.gateway.gateway.waiting.waiters)
    (listed,) = (await ask("GET /admin/waiting")).json()["waiting"]
    await ask("POST /admin/approvals/{id}/reject", listed["waits_for"])
    await held
    await ask("POST /admin/approvals/{id}/approve", waiting)
    await ask("POST /admin/approvals/{id}/reject", waiting, json={"reason": "No."})
    assert (await ask("GET /admin/approvals/{id}", waiting)).json()["history"]["status"] == "rejected"
    assert (await ask("POST /admin/approvals/reject", json={"ids": [waiting]})).json()["left"]
    assert (await ask("GET /admin/approvals", params={"status": "all"})).json()["approvals"]
    assert (await ask.gateway.admin("GET", "/approvals?status=rejected")).status_code == 400
    halt = (await ask("POST /admin/halts", json={"scope": "run", "name": "other", "agent": "alice"})).json()
    assert (await ask("GET /admin/halts")).json()["halts"]
    assert (await ask("GET /admin/events")).json()["events"]
    await ask("DELETE /admin/halts/{id}", halt["id"])
    await ask("POST /v1/runs", json={"id": "spent", "budget": {"calls": 1}})
    await ask("POST /admin/runs/resume", json={"agent": "alice", "run": "spent", "renew": True})
    await ask("POST /admin/runs/clear", json={"agent": "alice", "run": "spent"})
    await ask("POST /admin/runs/rollback", json={"agent": "alice", "run": "top"})
    assert (await ask("GET /admin/runs", params={"id": "top"})).json()["runs"]
    assert (await ask("GET /admin/runs/owners", params={"run": "child"})).json()["agents"]
    assert (await ask("GET /admin/tools/changes")).json()["changes"]
    assert (await ask("POST /admin/tools/accept", json={"tools": ["fs"]})).json()["accepted"]
    await ask("POST /v1/tools/{name}", "lookup")
    assert (await ask("GET /admin/tokens")).json()["tokens"]
    assert (await ask("POST /admin/tokens/revoke", json={"upstream": "crm"})).json()["revoked"]
    assert len((await ask("GET /admin/calls")).json()["calls"]) > 20
    await ask("GET /admin/calls/{id}/origins", (await ask("GET /admin/calls")).json()["calls"][0]["call_id"])
    assert (await ask("GET /admin/summary")).json()["failing"]
    assert (await ask("GET /admin/calls", params={"outcome": "success", "limit": 1})).json()["next_cursor"]
    assert (await ask("GET /admin/replicas")).json()["replicas"]
    assert (await ask("GET /admin/status")).json()["circuits"]
    await ask("GET /metrics")


async def test_real_answers_of_every_route_meet_it(ask):
    await use_the_agents_routes(ask)
    await use_the_operators_routes(ask)
    well_known = "/.well-known/oauth-protected-resource"
    for path in ("/healthz", "/readyz", "/openapi.json", well_known, f"{well_known}/mcp"):
        await ask(f"GET {path}")
    ask.gateway.gateway.stopping = True
    await ask("GET /readyz", status=503)

    assert routes_of(ask.document) - ask.worked == {"OPTIONS /proxy/{upstream}/{path}"}  # No tool here has that method.
