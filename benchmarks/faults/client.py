"""One call through the HTTP API or MCP, written down however it ends. Nothing here sends anything twice."""

import json
import time
from dataclasses import dataclass
from itertools import count
from typing import Any

import aiohttp

from benchmarks.faults.evidence import ACCEPTED, NO_ANSWER, SUCCESS, Answer
from callgate_gateway.api.mcp.translate import CALL_KEY, ERROR_KEY
from tests.support import mcp_wire
from tests.support.gateway import bearer

PROTOCOLS = ("HTTP", f"MCP {mcp_wire.MODERN}", f"MCP {mcp_wire.LEGACY}")
REPLICA_HEADER = "x-replica"


@dataclass(frozen=True)
class Work:
    tool: str
    arguments: dict[str, Any]
    key: str | None = None
    prefer: str | None = None


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(60))


class Client:
    def __init__(self, session: aiohttp.ClientSession, answers: list[Answer]) -> None:
        self.session = session
        self._answers = answers
        self._traces = count(1)

    async def call(self, url: str, protocol: str, work: Work) -> Answer:
        trace, began = f"{next(self._traces):032x}", time.monotonic()
        path, request = _request(protocol, work)
        request["headers"] |= {"traceparent": f"00-{trace}-{1:016x}-00", "x-run-id": work.arguments["run"]}
        request["headers"] |= {"idempotency-key": work.key} if work.key else {}
        request["headers"] |= {"prefer": work.prefer} if work.prefer else {}
        try:
            async with self.session.post(url + path, **request) as response:
                said = _read(response.status, await response.text())
                said["replica"] = response.headers.get(REPLICA_HEADER)
        except aiohttp.ClientError:
            said = {"code": NO_ANSWER}
        self._answers.append(answer := Answer(trace, work.tool, protocol, began, time.monotonic(), **said))
        return answer


def _request(protocol: str, work: Work) -> tuple[str, dict[str, Any]]:
    agent, params = work.arguments["agent"], {"name": work.tool, "arguments": work.arguments}
    if protocol == "HTTP":
        return f"/v1/tools/{work.tool}", {"json": work.arguments, "headers": bearer(agent)}
    if protocol.endswith(mcp_wire.MODERN):
        return "/mcp", mcp_wire.modern("tools/call", agent=agent, **params)
    return "/mcp", mcp_wire.legacy(None, agent=agent, id=1, method="tools/call", params=params)


def _read(status: int, text: str) -> dict[str, Any]:
    events = [line.removeprefix("data:") for line in text.splitlines() if line.startswith("data:")]
    try:
        message = json.loads(events[-1] if events else text)
        if "jsonrpc" in message:
            meta = message["result"]["_meta"]
            message = {**meta[CALL_KEY], "error": meta.get(ERROR_KEY)}
        call_id, error = message["call_id"], message.get("error") or {"code": SUCCESS, "executed": "yes"}
    except (ValueError, KeyError):
        return {"code": f"unreadable ({status} {text[:200]!r})"}
    told = {name: error.get(name) for name in ("code", "executed", "rule", "approval_id")}
    if status == 202:
        told["code"] = ACCEPTED
    return {"call_id": call_id, "replayed": "replay_of" in message, **told}
