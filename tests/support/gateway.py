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
from callgate_gateway.config.state_location import STATE_FOLDER
from callgate_gateway.console.sign_in import single_use_link
from tests.support.waiting import until

KEYS = {name: f"key-of-{name}-0123456789" for name in ("alice", "bob", "admin", "approver", "auditor")}
ALLOW_ALL = {"id": "everything", "decision": "allow", "agents": ["*"], "upstreams": ["*"]}
ALLOW_BUILTIN = {"id": "built-in", "decision": "allow", "agents": ["*"], "tools": ["gate_*"]}
CLIENT_SECONDS = 40  # The length of no timer in the product, so that hurrying one leaves clients alone.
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
        _write(folder / name, content)
    return folder / "callgate.yaml"


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))


def bearer(who):
    return {"Authorization": f"Bearer {KEYS.get(who, who)}"}


class Running:
    def __init__(self, config, clock):
        self.config = config
        self.folder = config.parent
        self.state_folder = self.folder / STATE_FOLDER
        self.clock = clock
        self._stack = AsyncExitStack()

    async def start(self, deployment=None):
        deployment = deployment or load_deployment(self.config)
        serving = await self._stack.enter_async_context(serve(deployment, clock=self.clock))
        self.url, self.gateway = serving.url, serving.gateway
        self.state_folder = self.gateway.state_folder
        limits = httpx.Limits(max_connections=None)
        client = httpx.AsyncClient(
            base_url=self.url, timeout=CLIENT_SECONDS, verify=NO_TLS, limits=limits, trust_env=False
        )
        self.http = await self._stack.enter_async_context(client)
        return self

    async def stop(self):
        await self._stack.aclose()

    async def restart(self):
        await self.stop()
        await self.start()

    def write(self, name, content):
        """Text as it is, and anything else as JSON."""
        _write(self.folder / name, content)

    async def reload(self, **settings):
        """Applies the files now, with these settings changed. Gives the reasons, if the edit was rejected."""
        if settings:
            _write(self.config, json.loads(self.config.read_text()) | settings)
        await self.gateway.reloader.reload()
        return "\n".join(map(str, self.gateway.reloader.rejected))

    async def drain(self):
        """Until every call has ended, including those whose callers have left."""
        await self.gateway.drain()

    def in_flight(self):
        return self.gateway.in_flight

    async def record_event(self, action):
        await self.gateway.events.record(action, None, {})

    async def console_link(self, who):
        return await single_use_link(self.gateway, who, KEYS[who])

    async def status(self):
        return (await self.admin("GET", "/status")).raise_for_status().json()

    async def until_status(self, condition):
        async def holds():
            return condition(await self.status())

        return await until(holds)

    async def until_listed(self, name):
        async def listed():
            return name in await self.tool_names()

        await until(listed)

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
        async with httpx2.AsyncClient(
            headers={**bearer(agent), **(headers or {})}, timeout=CLIENT_SECONDS, verify=NO_TLS
        ) as http:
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
