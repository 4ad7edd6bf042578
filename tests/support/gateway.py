"""A real gateway on loopback, from files that a test describes."""

import json
import socket
import ssl
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from callgate_gateway.app import serve
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.config.state import STATE_FOLDER

KEYS = {name: f"key-of-{name}-0123456789" for name in ("alice", "bob", "admin", "approver", "auditor")}
ALLOW_ALL = {"id": "everything", "decision": "allow", "agents": ["*"], "upstreams": ["*"]}
ALLOW_BUILTIN = {"id": "built-in", "decision": "allow", "agents": ["*"], "tools": ["gate_*"]}
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the trust store would be most of a test's time.


def tool(name, method="GET", path=None, **more):
    return {"name": name, "upstream": "api", "http": {"method": method, "path": path or f"/{name}"}, **more}


def schema(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_deployment(folder, *, tools=(), rules=(ALLOW_ALL,), policy=None, **settings):
    """Agents alice (a reader) and bob, and one operator of each role. `policy` has a policy file's other sections."""
    settings = {
        "listen": "127.0.0.1:0",
        "linger": 0,
        "agents": {"alice": {"key": KEYS["alice"], "roles": ["reader"]}, "bob": {"key": KEYS["bob"]}},
        "operators": {role: {"key": KEYS[role], "role": role} for role in ("admin", "approver", "auditor")},
        **settings,
    }
    files = {
        "callgate.yaml": settings,
        "tools/tools.json": list(tools),
        "policies/policy.json": {"rules": list(rules), **(policy or {})},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1))
    return folder / "callgate.yaml"


def bearer(who):
    return {"Authorization": f"Bearer {KEYS.get(who, who)}"}


class Running:
    def __init__(self, config, clock):
        self.config = config
        self.folder = config.parent
        self.state_folder = self.folder / STATE_FOLDER
        self.clock = clock
        self._stack = AsyncExitStack()

    async def start(self):
        serving = await self._stack.enter_async_context(serve(load_deployment(self.config), clock=self.clock))
        self.url, self.gateway = serving.url, serving.gateway
        self.state_folder = self.gateway.state_folder
        limits = httpx.Limits(max_connections=None)
        client = httpx.AsyncClient(base_url=self.url, timeout=30, verify=NO_TLS, limits=limits, trust_env=False)
        self.http = await self._stack.enter_async_context(client)
        return self

    async def stop(self):
        await self._stack.aclose()

    async def restart(self):
        await self.stop()
        await self.start()

    async def post(self, name, arguments=None, *, agent="alice", run=None, key=None, headers=None, **options):
        headers = {**({"Idempotency-Key": key} if key else {}), **(headers or {})}
        headers = {**bearer(agent), **({"X-Run-Id": run} if run else {}), **(headers or {})}
        return await self.http.post(f"/v1/tools/{name}", json=arguments, headers=headers, **options)

    async def call(self, name, arguments=None, **options):
        return (await self.post(name, arguments, **options)).json()

    async def error(self, name, arguments=None, **options):
        answer = await self.call(name, arguments, **options)
        assert not answer["success"], answer
        return answer["error"]

    async def outcome(self, name, arguments=None, **options):
        answer = await self.call(name, arguments, **options)
        return "success" if answer["success"] else answer["error"]["code"]

    async def tool_names(self, agent="alice"):
        return [entry["name"] for entry in (await self.http.get("/v1/tools", headers=bearer(agent))).json()["tools"]]

    @asynccontextmanager
    async def mcp(self, agent="alice", *, mode="auto", path="/mcp", headers=None, **options):
        async with httpx2.AsyncClient(headers={**bearer(agent), **(headers or {})}, timeout=30, verify=NO_TLS) as http:
            transport = streamable_http_client(self.url + path, http_client=http)
            async with Client(transport, mode=mode, **options) as client:
                yield client

    def audit(self, **where):
        with AuditReader(self.state_folder) as reader:
            return [record.to_json() for record in reader.calls(Filter(**where))]

    def events(self):
        with AuditReader(self.state_folder) as reader:
            return [event.to_json() for event in reader.events()]

    async def runs(self, method, path="", body=None, *, agent="alice"):
        return await self.http.request(method, f"/v1/runs{path}", json=body, headers=bearer(agent))

    async def admin(self, method, path, body=None, *, who="admin", **options):
        return await self.http.request(method, f"/admin{path}", json=body, headers=bearer(who), **options)

    def stored_bytes(self):
        return b"".join(path.read_bytes() for path in self.state_folder.glob("audit.db*"))
