"""The arms with no gateway. They have its default attempts, statuses and backoff."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.long_runs import arms
from benchmarks.long_runs.agent import Answer
from benchmarks.long_runs.harder.agent import Claim
from benchmarks.long_runs.harder.tasks import GET_RECORD, SET_REGION, UNDO
from benchmarks.long_runs.tasks import Tool
from callgate_gateway.resilience.retry import backoff_seconds

_TRY_AGAIN: Answer = {"success": False, "error": {"retryable": True}}


class BlindClient:
    """Resends whatever fails, and cannot roll back."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http

    async def send(self, tool: Tool, arguments: dict[str, Any], run: str) -> Answer:
        async for _ in _attempts():
            if answer := _final(*await arms.post(self._http, tool, arguments, {})):
                return answer
        return _TRY_AGAIN

    async def roll_back(self, run: str) -> Claim:
        return Claim.STUCK


@dataclass
class _Write:
    tool: Tool
    arguments: dict[str, Any]
    before: dict[str, Any]
    key: str = field(default_factory=secrets.token_hex)
    in_doubt: bool = False
    undo: "_Write | None" = None


class CarefulClient:
    """Checks the schema, keeps a journal of writes with a snapshot and a key for each, and rolls back from it.

    It resends a write only once a read has shown that it did not happen, or under the same key where that is honoured.
    """

    def __init__(self, http: aiohttp.ClientSession, *, reads_back: bool = True) -> None:
        self._http = http
        self._reads_back = reads_back
        self._plain = BlindClient(http)
        self._journals: defaultdict[str, dict[int, _Write]] = defaultdict(dict)

    async def send(self, tool: Tool, arguments: dict[str, Any], run: str) -> Answer:
        if tool is not GET_RECORD and (violations := arms.violations_of(arguments)):
            return {"success": False, "error": {"violations": violations}}
        if not tool.writes:
            return await self._plain.send(tool, arguments, run)
        journal, item = self._journals[run], arguments["item"]
        if item not in journal:
            if not (before := await self._read(item))["success"]:
                # The record of a wrong id cannot be read. The write's own answer says what is wrong.
                return before if before is _TRY_AGAIN else await self._plain.send(tool, arguments, run)
            journal[item] = _Write(tool, arguments, before["result"])
        return await self._make(journal[item])

    async def roll_back(self, run: str) -> Claim:
        """Newest first. It leaves a record that someone else has changed, and goes on with the rest."""
        claim = Claim.ROLLED_BACK
        for item, write in reversed(self._journals[run].items()):
            if not (now := await self._read(item))["success"]:
                return Claim.STUCK
            if now["result"] == write.before:
                continue
            if write.tool is SET_REGION and now["result"]["region"] != write.arguments["region"]:
                claim = Claim.CONFLICT
                continue
            arguments = {"item": item, "region": write.before["region"]}
            write.undo = write.undo or _Write(UNDO[write.tool], arguments, now["result"])
            if not (await self._make(write.undo))["success"]:
                return Claim.STUCK
        return claim

    async def _make(self, write: _Write) -> Answer:
        made = {"success": True, "result": {}}
        async for _ in _attempts():
            if write.in_doubt:
                if happened := await self._happened(write):
                    return made
                if happened is None and not write.tool.modern:
                    return _TRY_AGAIN
            status, body = await arms.post(self._http, write.tool, write.arguments, {"Idempotency-Key": write.key})
            write.in_doubt = True
            if status == 200 and self._reads_back and not await self._happened(write):
                continue
            if answer := _final(status, body):
                return answer
        return made if await self._happened(write) else _TRY_AGAIN

    async def _happened(self, write: _Write) -> bool | None:
        now = await self._read(write.arguments["item"])
        return now["result"] != write.before if now["success"] else None

    async def _read(self, item: int) -> Answer:
        return await self._plain.send(GET_RECORD, {"item": item}, "")


async def _attempts() -> AsyncIterator[None]:
    for attempt in range(arms.RETRY.attempts):
        if attempt:
            await asyncio.sleep(backoff_seconds(arms.RETRY, attempt, jitter=0.5))
        yield


def _final(status: int | None, body: Any) -> Answer | None:
    if status == 200:
        return {"success": True, "result": body}
    if status and status not in arms.RETRY.statuses:
        return {"success": False, "error": {"status": status, "detail": body}}
    return None
