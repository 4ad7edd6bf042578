"""The ways in. Each has a method for what it can do, and counts the processor time of Callgate's part on its side."""

import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import msgspec

import callgate
from benchmarks.speed.deployments import ADMIN_KEY
from benchmarks.speed.load import SILENCE_SECONDS, BenchmarkError
from benchmarks.speed.service import LEGACY_REVISION, MCP_REVISION, Json
from benchmarks.speed.traffic import KEY, MCP_ACCEPT

COMMAND = [sys.executable, "-m", "callgate_gateway.cli"]
_HELLO = {"protocolVersion": LEGACY_REVISION, "capabilities": {}, "clientInfo": {"name": "features", "version": "1"}}
_ENVELOPE = {"io.modelcontextprotocol/protocolVersion": MCP_REVISION, "io.modelcontextprotocol/clientCapabilities": {}}


class Answer(NamedTuple):
    call_id: str
    outcome: str
    """`success`, or an error's code."""
    value: Any
    """The result, or the error."""

    @classmethod
    def of(cls, body: Any) -> "Answer":
        if body["success"]:
            return cls(body["call_id"], "success", body["result"])
        return cls(body["call_id"], body["error"]["code"], body["error"])


def cpu_seconds(pid: int) -> float:
    """By the clock that clock_getcpuclockid(3) gives on Linux, since /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def loopback_client(url: str) -> httpx.Client:
    """It has no TLS, so it need not spend time on loading certificates."""
    return httpx.Client(base_url=url, timeout=SILENCE_SECONDS, trust_env=False, verify=False)


class Way:
    def __init__(self, url: str, config: Path) -> None:
        self.url, self.config = url, config
        self.http = loopback_client(url)
        self.http.headers.update(_bearer(KEY))
        self.open()

    def open(self) -> None:
        pass

    def close(self) -> None:
        self.http.close()

    def cpu_seconds(self) -> float:
        return 0

    def environment(self, key: str) -> dict[str, str]:
        return os.environ | {"CALLGATE_URL": self.url, "CALLGATE_KEY": key, "COLUMNS": "200"}


class Http(Way):
    def call(self, run: str, tool: str, arguments: Json, key: str | None = None) -> Answer:
        return Answer.of(self.http.post(f"/v1/tools/{tool}", json=arguments, headers=_in_run(run, key)).json())

    def tools(self) -> str:
        return self.http.get("/v1/tools").text

    def find_tools(self, run: str, query: str) -> str:
        return self.http.get("/v1/tools", params={"q": query}).text

    def roll_back(self, run: str) -> None:
        self.http.post(f"/v1/runs/{run}/rollback", json={})

    def approve(self, approval_id: str) -> None:
        self.http.post(f"/admin/approvals/{approval_id}/approve", json={}, headers=_bearer(ADMIN_KEY))

    def search(self, text: str) -> str:
        return self.http.get("/admin/calls", params={"search": text}, headers=_bearer(ADMIN_KEY)).text

    def review(self, run: str) -> str:
        return self.http.get("/admin/calls", params={"run": run}, headers=_bearer(ADMIN_KEY)).text


class Proxy(Way):
    def call(self, run: str, tool: str, arguments: Json, key: str | None = None) -> Answer:
        rest = {name: value for name, value in arguments.items() if name != "id"}
        path, headers = f"/proxy/stock/{tool}/{arguments['id']}", _in_run(run, key)
        if "lines" in rest:
            response = self.http.post(path, json=rest, headers=headers)
        else:
            response = self.http.get(path, params=rest, headers=headers)
        if "callgate-error" in response.headers:
            return Answer.of(response.json())
        return Answer(response.headers["callgate-call-id"], "success", response.json())


class Mcp(Way):
    def request(self, method: str, params: Json) -> Any:
        headers = {"accept": MCP_ACCEPT, "mcp-protocol-version": MCP_REVISION, "mcp-method": method}
        headers |= {"mcp-name": params["name"]} if "name" in params else {}
        message = _request(method, params | {"_meta": _ENVELOPE | params.get("_meta", {})})
        return self.http.post("/mcp", json=message, headers=headers).json()["result"]

    def naming(self, run: str) -> Json:
        return {"dev.callgate/run": run}

    def call(self, run: str, tool: str, arguments: Json, key: str | None = None) -> Answer:
        meta = self.naming(run) | ({"dev.callgate/idempotency-key": key} if key else {})
        result = self.request("tools/call", {"name": tool, "arguments": arguments, "_meta": meta})
        call_id = result["_meta"]["dev.callgate/call"]["call_id"]
        if error := result["_meta"].get("dev.callgate/error"):
            return Answer(call_id, error["code"], error)
        return Answer(call_id, "success", json.loads(result["content"][0]["text"]))

    def tools(self) -> str:
        pages = [self.request("tools/list", {})]
        while cursor := pages[-1].get("nextCursor"):
            pages.append(self.request("tools/list", {"cursor": cursor}))
        return str(pages)

    def find_tools(self, run: str, query: str) -> str:
        return str(self.call(run, "gate_find_tools", {"query": query}).value)

    def roll_back(self, run: str) -> None:
        self.call(run, "gate_rollback", {})


class LegacyMcp(Mcp):
    def open(self) -> None:
        self.http.headers["accept"] = MCP_ACCEPT
        session_id = self.http.post("/mcp", json=_request("initialize", _HELLO)).headers["mcp-session-id"]
        self.http.headers.update({"mcp-session-id": session_id, "mcp-protocol-version": LEGACY_REVISION})
        self.http.post("/mcp", json={"jsonrpc": "2.0", "method": "notifications/initialized"}).raise_for_status()

    def request(self, method: str, params: Json) -> Any:
        return self.http.post("/mcp", json=_request(method, params)).json()["result"]


class Stdio(Mcp):
    """A plain bridge has one run for life, so this one follows conversations, which it is told as Codex would."""

    def naming(self, run: str) -> Json:
        return {"x-codex-turn-metadata": {"session_id": run, "thread_id": run}}

    def open(self) -> None:
        environment = self.environment(KEY) | {"CODEX_HOME": str(self.config.with_name("empty"))}
        self._bridge = subprocess.Popen(
            [*COMMAND, "stdio", "--follow", "codex"], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.request("initialize", _HELLO)

    def close(self) -> None:
        self._bridge.communicate()
        super().close()

    def cpu_seconds(self) -> float:
        return cpu_seconds(self._bridge.pid)

    def request(self, method: str, params: Json) -> Any:
        assert self._bridge.stdin and self._bridge.stdout
        self._bridge.stdin.write(msgspec.json.encode(_request(method, params)) + b"\n")
        self._bridge.stdin.flush()
        for line in self._bridge.stdout:
            if "id" in (message := json.loads(line)):
                return message["result"]
        raise BenchmarkError("`callgate stdio` ended")


class Client(Way):
    def open(self) -> None:
        self._client, self._spent = callgate.Client(self.url, KEY), 0.0

    def close(self) -> None:
        self._client.close()
        super().close()

    def cpu_seconds(self) -> float:
        return self._spent

    @contextmanager
    def _counted(self) -> Iterator[callgate.Client]:
        began = time.thread_time()
        yield self._client
        self._spent += time.thread_time() - began

    def call(self, run: str, tool: str, arguments: Json, key: str | None = None) -> Answer:
        with self._counted() as client:
            return Answer.of(client.call(tool, arguments, run=run, idempotency_key=key))

    def tools(self) -> str:
        with self._counted() as client:
            tools = client.tools()
        return str(tools)

    def find_tools(self, run: str, query: str) -> str:
        with self._counted() as client:
            return str(client.tools(query=query))

    def roll_back(self, run: str) -> None:
        with self._counted() as client:
            client.rollback(run=run)


class Command(Way):
    def cpu_seconds(self) -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def _run(self, key: str, *words: str, given: str = "") -> str:
        """In an empty folder, so that it reads the deployment's files only when they are named."""
        (folder := self.config.with_name("empty")).mkdir(exist_ok=True)
        ended = subprocess.run(
            [*COMMAND, *words], input=given, env=self.environment(key), cwd=folder, capture_output=True, text=True
        )
        return ended.stdout or ended.stderr

    def call(self, run: str, tool: str, arguments: Json) -> Answer:
        printed = self._run(KEY, "tools", "call", tool, "-", "--run", run, "--json", given=json.dumps(arguments))
        return Answer.of(json.loads(printed))

    def tools(self) -> str:
        return self._run(KEY, "tools", "list")

    def find_tools(self, run: str, query: str) -> str:
        return str(self.call(run, "gate_find_tools", {"query": query}).value)

    def roll_back(self, run: str) -> None:
        self._run(ADMIN_KEY, "runs", "rollback", run, "--agent", "agent")

    def approve(self, approval_id: str) -> None:
        self._run(ADMIN_KEY, "approvals", "approve", approval_id)

    def search(self, text: str) -> str:
        return self._run(ADMIN_KEY, "audit", "list", "--search", text, "-c", str(self.config))

    def review(self, run: str) -> str:
        return self._run(ADMIN_KEY, "runs", "show", run, "-c", str(self.config))


class Console(Way):
    def open(self) -> None:
        del self.http.headers["authorization"]
        self._token = _field("form_token", self._submit("/sign-in", key=ADMIN_KEY))

    def _page(self, path: str, **query: str) -> str:
        return self.http.get(f"/console{path}", params=query).raise_for_status().text

    def _submit(self, path: str, **form: str) -> str:
        return self.http.post(f"/console{path}", data=form, follow_redirects=True).raise_for_status().text

    def tools(self) -> str:
        return self._page("/tools")

    def find_tools(self, run: str, query: str) -> str:
        return self._page("/tools", q=query)

    def roll_back(self, run: str) -> None:
        form = {"form_token": self._token, "agent": "agent", "run": run}
        self._submit("/run/rollback", **form, shown=_field("shown", self._submit("/run/rollback", **form)))

    def approve(self, approval_id: str) -> None:
        self._page(f"/approvals/{approval_id}")
        self._submit(f"/approvals/{approval_id}/approve", form_token=self._token)

    def search(self, text: str) -> str:
        return self._page("/calls", search=text)

    def review(self, run: str) -> str:
        return self._page("/run", agent="agent", run=run)


WAYS: dict[str, type[Way]] = {
    "http": Http,
    "mcp": Mcp,
    "legacy": LegacyMcp,
    "stdio": Stdio,
    "proxy": Proxy,
    "client": Client,
    "command": Command,
    "console": Console,
}


def _bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


def _in_run(run: str, key: str | None) -> dict[str, str]:
    return {"x-run-id": run} | ({"idempotency-key": key} if key else {})


def _request(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def _field(name: str, page: str) -> str:
    return str(re.findall(f'name="{name}" value="([^"]*)"', page)[0])
