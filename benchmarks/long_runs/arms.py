"""What stands between the agent and the tools."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import jsonschema_rs

from benchmarks.long_runs.agent import Answer, Send
from benchmarks.long_runs.tasks import BY_NAME, REGIONS, Tool
from callgate_gateway.app import serve
from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.resilience.retry import backoff_seconds
from callgate_registry.settings import Retry

Arm = Callable[[str], AbstractAsyncContextManager[Send]]  # Takes the tool service's URL.

RETRY = Retry()  # The arms that retry get the gateway's default attempts, statuses and backoff.
_SCHEMA = {
    "type": "object",
    "properties": {"item": {"type": "integer"}, "region": {"type": "string", "enum": REGIONS}},
    "required": ["item", "region"],
}
_VALIDATOR = jsonschema_rs.validator_for(_SCHEMA)


def _without_gateway(*, attempts: int, careful: bool) -> Arm:
    """A careful client checks the schema, sends a key where one is honoured, and resends no other write in doubt."""

    @asynccontextmanager
    async def arm(url: str) -> AsyncIterator[Send]:
        async def send(tool: Tool, arguments: dict[str, Any], _run: str) -> Answer:
            if careful and (violations := violations_of(arguments)):
                return {"success": False, "error": {"violations": violations}}
            keyed = careful and tool.writes and tool.modern
            headers = {"Idempotency-Key": secrets.token_hex()} if keyed else {}
            for attempt in range(attempts):
                if attempt:
                    await asyncio.sleep(backoff_seconds(RETRY, attempt, jitter=0.5))
                status, body = await post(http, tool, arguments, headers)
                if status == 200:
                    return {"success": True, "result": body}
                if status and status not in RETRY.statuses:
                    break
                if careful and tool.writes and not keyed and status != 429:
                    return {"success": False, "error": {"executed": "unknown"}}
            return {"success": False, "error": {"status": status, "detail": body}}

        async with aiohttp.ClientSession(url) as http:
            yield send

    return arm


def violations_of(arguments: dict[str, Any]) -> list[str]:
    return [error.message for error in _VALIDATOR.iter_errors(arguments)]


async def post(
    http: aiohttp.ClientSession, tool: Tool, arguments: dict[str, Any], headers: dict[str, str]
) -> tuple[int | None, Any]:
    try:
        async with http.post(f"/{tool.name}", json=arguments, headers=headers) as response:
            return response.status, await response.json()
    except aiohttp.ClientConnectionError:
        return None, None


@asynccontextmanager
async def _through_callgate(url: str) -> AsyncIterator[Send]:
    async with open_gateway(url, [definition(tool) for tool in BY_NAME.values()]) as http:
        yield partial(call_gateway, http)


async def call_gateway(http: aiohttp.ClientSession, tool: Tool, arguments: dict[str, Any], run: str) -> Answer:
    async with http.post(f"/v1/tools/{tool.name}", json=arguments, headers={"X-Run-Id": run}) as response:
        answer: Answer = await response.json()
        return answer


@asynccontextmanager
async def open_gateway(url: str, tools: list[dict[str, Any]]) -> AsyncIterator[aiohttp.ClientSession]:
    key = secrets.token_hex()
    with TemporaryDirectory() as folder:
        async with (
            serve(load_deployment(_write_deployment(Path(folder), url, key, tools))) as gateway,
            aiohttp.ClientSession(gateway.url, headers={"Authorization": f"Bearer {key}"}) as http,
        ):
            yield http


def _write_deployment(folder: Path, url: str, key: str, tools: list[dict[str, Any]]) -> Path:
    files = {
        "callgate.yaml": {
            "listen": "127.0.0.1:0",
            "agents": {"agent": {"key": key}},
            "upstreams": {"service": {"url": url}},
            "defaults": {"retry": {"backoff": RETRY.backoff}},
        },
        "tools/tools.json": tools,
        "policies/policy.json": {
            "rules": [{"id": "all", "decision": "allow", "agents": ["agent"], "upstreams": ["service"]}]
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder / "callgate.yaml"


def definition(tool: Tool) -> dict[str, Any]:
    return {
        "name": tool.name,
        "when_not_to_use": "The task does not name it.",
        "upstream": "service",
        "http": {"method": "POST", "path": f"/{tool.name}"},
        "effect": "write" if tool.writes else "read",
        "input_schema": _SCHEMA,
        **({"idempotency_header": "Idempotency-Key"} if tool.writes and tool.modern else {}),
    }


ARMS: dict[str, Arm] = {
    "Direct": _without_gateway(attempts=1, careful=False),
    "Blind retries": _without_gateway(attempts=RETRY.attempts, careful=False),
    "Careful client": _without_gateway(attempts=RETRY.attempts, careful=True),
    "Callgate": _through_callgate,
}
