"""`audit.retention`: pruning the log while the gateway serves, in a thread of its own."""

import asyncio
import logging
import threading
from collections.abc import Callable
from math import inf
from pathlib import Path

from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.pruning import AlreadyPruning, NotPruned, Pruning
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.config.retention import SHORT_SECONDS
from callgate_gateway.config.settings import AuditSettings
from callgate_gateway.core.call import id_prefix
from callgate_gateway.core.clock import Clock
from callgate_registry.models import format_duration

log = logging.getLogger("callgate")

POLL_SECONDS = 1
STEP_ROWS = 20_000  # Of each chain, under one event.
_MAX_PERIOD_SECONDS = 3600
_RETRY_SECONDS = 60
_CLOSING_SECONDS = 2
_JUMP_SECONDS = 3600  # A smaller one is not worth a warning.


class Pruner:
    def __init__(self, folder: Path, audit: AuditLog, settings: Callable[[], AuditSettings], clock: Clock) -> None:
        self._folder = folder
        self._audit = audit
        self._settings = settings
        self._clock = clock
        self._epoch = clock.now() - clock.monotonic()
        self._loop = asyncio.get_running_loop()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pruner", daemon=True)
        self.problem: str | None = None  # Why records are kept past their time.

    def start(self) -> None:
        self._thread.start()

    async def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join, _CLOSING_SECONDS)

    def prune(self, database: str | None, retention: float) -> bool:
        """One round, over this folder's log and then the fleet's. False if another process had the turn."""
        problem, had_turn, now = None, True, self._clock.now()
        # A clock that is set forward by mistake must not age the records: only time that has passed does.
        counted = min(now, self._epoch + self._clock.monotonic())
        if now - counted > _JUMP_SECONDS:
            problem = (
                f"the clock has jumped forward by {(now - counted) / 3600:,.0f}h, and audit.retention keeps records "
                "that much longer; if the clock is right, restart the gateway"
            )
        for local in (True, False) if database else (True,):
            try:
                self._prune_copy(database, retention, counted, local=local)
            except AlreadyPruning:
                had_turn = False
            except Exception as error:
                problem = f"audit.retention is not being applied: {error}"
        if problem and problem != self.problem:
            log.error("%s", problem)
        self.problem = problem
        return had_turn

    def _run(self) -> None:
        last, applied = -inf, None
        while True:
            settings, now = self._settings(), self._clock.monotonic()
            if (retention := settings.retention) is None:
                self.problem = applied = None
            else:
                period = min(retention / 10, _RETRY_SECONDS if self.problem else _MAX_PERIOD_SECONDS)
                if (retention != applied or now - last >= period) and self.prune(settings.database, retention):
                    last, applied = now, retention
            if self._closing.wait(POLL_SECONDS):
                return

    def _prune_copy(self, database: str | None, retention: float, now: float, *, local: bool) -> None:
        pruning = Pruning(self._folder, database, local, now - retention, STEP_ROWS)
        named = format_duration(retention)
        if retention < SHORT_SECONDS:
            _refuse_a_slip(pruning, named)

        def stopping() -> bool:
            return self._closing.is_set() or self._settings().retention != retention

        while not stopping():
            if pruning.carry_out(self._clock.now(), None, self._record, stopping, retention=named) < STEP_ROWS:
                return

    def _record(self, event: EventRecord) -> None:
        # Not through `Events`, whose redaction could alter a hash, and which does not wait for the disk.
        async def write() -> None:
            await self._audit.begin(event, synced=True)

        asyncio.run_coroutine_threadsafe(write(), self._loop).result()


def _refuse_a_slip(pruning: Pruning, retention: str) -> None:
    """`90s` is one key from `90d`, so a short retention that is new to a log does not take that log's history."""
    with AuditReader(pruning.folder, pruning.target) as reader:
        old = id_prefix(pruning.before - SHORT_SECONDS)
        if not any(reader.source.query("SELECT 1 FROM records WHERE kind = 'call' AND id < ? LIMIT 1", old)):
            return
        if (last := reader.latest_event(pruning.action(reader))) and last.detail.get("retention") == retention:
            return
    command = f"callgate audit prune --before {retention}{' --local' * bool(pruning.database and pruning.local)}"
    raise NotPruned(f"{retention} would delete more than a day of records. If that is meant, run `{command}` once")
