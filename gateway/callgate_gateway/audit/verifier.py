"""Verifying the log for a running gateway. It hashes every record, so a process of its own does it."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.verification import verify
from callgate_gateway.core.clock import Clock, timestamp
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.protocol import FOREVER, GLOBAL, Store


class LogCheck(msgspec.Struct):
    operator: str
    began: str
    finished: bool = False
    records: int = 0
    heads: list[str] = []
    problems: list[str] = []
    failure: str | None = None  # Why it could not be carried out, which says nothing of the log.


class Verifier:
    """The latest check is kept in the store, where every replica that reads the same log finds it."""

    def __init__(self, folder: Path, chain: str, database: str | None, store: Store, clock: Clock) -> None:
        self._folder = folder
        self._database = database
        self._store = store
        self._clock = clock
        self._entry = f"log-check:{chain}" if store.shared and not database else "log-check"
        self._task: asyncio.Task[None] | None = None

    async def latest(self) -> LogCheck | None:
        stored = await self._store.transact(GLOBAL, lambda txn: txn.get(self._entry))
        return msgspec.json.decode(stored, type=LogCheck) if stored else None

    async def start(self, operator: str, wait_seconds: float) -> None:
        """Joins the check that this process has under way, if it has one."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._check(LogCheck(operator, timestamp(self._clock.now()))))
        await asyncio.wait([self._task], timeout=wait_seconds)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _check(self, check: LogCheck) -> None:
        await self._keep(check)
        try:
            check = await self._in_a_process(check)
        except OSError as error:
            check.failure = f"its process did not start: {error}"
        except asyncio.CancelledError:
            check.failure = "the gateway was stopped"
        check.finished = True
        await self._keep(check)

    async def _in_a_process(self, check: LogCheck) -> LogCheck:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe)
        try:
            # Not as arguments, where other users could read the database's password.
            answer, _ = await process.communicate(msgspec.json.encode([str(self._folder), self._database, check]))
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            return msgspec.structs.replace(check, failure="the log could not be read; the gateway's own log says why")
        return msgspec.json.decode(answer, type=LogCheck)

    async def _keep(self, check: LogCheck) -> None:
        with suppress(Unavailable):
            await self._store.transact(GLOBAL, lambda txn: txn.put(self._entry, msgspec.json.encode(check), FOREVER))


def _main() -> None:
    os.nice(10)
    folder, database, check = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, str | None, LogCheck])
    with AuditReader(Path(folder), database) as log:
        found = verify(log)
    check.records, check.heads, check.problems = found.records, list(map(str, found.heads)), found.problems
    sys.stdout.buffer.write(msgspec.json.encode(check))


if __name__ == "__main__":
    _main()
