"""A running gateway: its parts, put together, started and stopped."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from gateway.audit.log import AuditLog
from gateway.audit.records import EventRecord
from gateway.audit.redaction import Redaction
from gateway.audit.strangers import Strangers
from gateway.builtin.handlers import Builtins
from gateway.call import Call, new_id
from gateway.clock import Clock, timestamp
from gateway.config.deployment import STATE_FOLDER, Deployment
from gateway.guards.fingerprints import Fingerprints
from gateway.guards.ledger import Ledger
from gateway.live import Live
from gateway.pins import Pins
from gateway.pipeline import Pipeline
from gateway.resilience.breaker import Circuits
from gateway.resilience.sender import Sender
from gateway.store.embedded import EmbeddedStore
from gateway.store.protocol import Store

log = logging.getLogger("callgate")


class Gateway:
    def __init__(self, live: Live, store: Store, audit: AuditLog, fingerprints: Fingerprints, clock: Clock) -> None:
        self.live = live
        self.store = store
        self.audit = audit
        self.clock = clock
        self.fingerprints = fingerprints
        self.circuits = Circuits(clock)
        self.strangers = Strangers(audit, clock)
        sender = Sender(self.circuits, clock, random.random)
        self._pipeline = Pipeline(Ledger(store, fingerprints, clock), audit, sender, Builtins(), self.circuits, clock)
        self._in_flight = 0
        self._idle = asyncio.Event()

    async def call(self, call: Call) -> None:
        """Never cancel this; use `call.abandon()`."""
        self._in_flight += 1
        try:
            if call.tool_name not in self.live.snapshot.tools:
                await self.live.first_listings()
            await self._pipeline.run(call, self.live.snapshot)
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    async def record_event(self, action: str, operator: str | None, detail: dict[str, Any]) -> None:
        now = self.clock.now()
        detail = Redaction(self.live.snapshot.redactor).value(detail)
        await self.audit.end(
            EventRecord(event_id=new_id(now), time=timestamp(now), operator=operator, action=action, detail=detail)
        )

    async def drain(self) -> None:
        while self._in_flight:
            self._idle.clear()
            await self._idle.wait()

    async def problems(self) -> list[str]:
        """Why calls cannot be served now, if they cannot."""
        return [problem for problem in (await self.store.problem(), self.audit.problem) if problem]


@asynccontextmanager
async def open_gateway(deployment: Deployment, clock: Clock | None = None) -> AsyncIterator[Gateway]:
    """Raises InvalidDeployment, FolderInUse or NewerFormat."""
    clock = clock or Clock()
    folder = deployment.folder / STATE_FOLDER
    async with AsyncExitStack() as stack:
        live = Live(deployment)
        stack.push_async_callback(live.close)
        live.require_sound()
        store = EmbeddedStore(folder, clock)
        stack.push_async_callback(store.close)
        live.pins = Pins(store)
        audit = AuditLog(folder)
        stack.push_async_callback(audit.close)
        await audit.start()
        gateway = Gateway(live, store, audit, await Fingerprints.shared_through(store), clock)
        stack.push_async_callback(gateway.drain)
        yield gateway
