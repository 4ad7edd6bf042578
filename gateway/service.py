"""A running gateway: its parts, put together, started and stopped."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from gateway.audit.log import AuditLog
from gateway.audit.reader import AuditReader
from gateway.audit.strangers import Strangers
from gateway.builtin_tools import Builtins
from gateway.call import Call
from gateway.clock import Clock
from gateway.config.deployment import STATE_FOLDER, Deployment
from gateway.events import Events
from gateway.guards.approvals import Inbox
from gateway.guards.fingerprints import Fingerprints
from gateway.guards.halts import Halts
from gateway.guards.ledger import Ledger
from gateway.identity import Agent
from gateway.live import Live
from gateway.pins import Pins
from gateway.pipeline import Pipeline
from gateway.reloading import Reloader
from gateway.resilience.breaker import Circuits
from gateway.resilience.sender import Sender
from gateway.runs.access import in_scope
from gateway.runs.book import RunBook
from gateway.runs.shelf import Shelf
from gateway.store.embedded import EmbeddedStore
from gateway.store.protocol import Store
from gateway.tokens import Tokens
from tool_registry.tool import Tool

T = TypeVar("T")


class Gateway:
    def __init__(self, live: Live, store: Store, audit: AuditLog, fingerprints: Fingerprints, clock: Clock) -> None:
        self.live = live
        self.store = store
        self.audit = audit
        self.clock = clock
        self.fingerprints = fingerprints
        self.circuits = Circuits(clock)
        self.tokens = Tokens(clock)
        self.strangers = Strangers(audit, clock)
        self.events = Events(audit, lambda: live.snapshot.redactor, clock)
        self.reloader = Reloader(live, self.events)
        self.halts = Halts(store)
        self.inbox = Inbox(store, clock)
        self.runs, shelf = RunBook(store, clock), Shelf(store)
        ledger = Ledger(store, fingerprints, self.inbox, self.runs, self.events, clock)
        sender = Sender(self.circuits, self.halts.refusal, clock, random.random)
        self._pipeline = Pipeline(
            ledger, audit, self.halts, self.circuits, sender, Builtins(self.runs, shelf), shelf, clock
        )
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

    async def tools_for(self, agent: Agent, run_id: str) -> list[Tool]:
        await self.live.first_listings()
        scope = await self.runs.scope(agent.name, run_id)
        return [tool for tool in self.live.snapshot.tools_for(agent) if in_scope(scope, tool)]

    async def read_audit(self, query: Callable[[AuditReader], T]) -> T:
        """Off the event loop, so that review never delays a call."""

        def run() -> T:
            with AuditReader(self.live.snapshot.deployment.folder / STATE_FOLDER) as reader:
                return query(reader)

        return await asyncio.to_thread(run)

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
        for upstream in live.snapshot.upstreams.values():
            await upstream.file_read()
        live.require_sound()
        store = EmbeddedStore(folder, clock)
        stack.push_async_callback(store.close)
        live.pins = Pins(store)
        audit = AuditLog(folder)
        stack.push_async_callback(audit.close)
        await audit.start()
        gateway = Gateway(live, store, audit, await Fingerprints.shared_through(store), clock)
        await gateway.halts.refresh()
        stack.callback(gateway.tokens.close)
        stack.push_async_callback(gateway.drain)
        stack.callback(asyncio.create_task(gateway.reloader.watch()).cancel)
        yield gateway
