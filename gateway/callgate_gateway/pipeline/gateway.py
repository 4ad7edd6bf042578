"""A running gateway: its parts, put together, started and stopped."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from callgate_gateway.audit.events import Events
from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.shipping import Shipper
from callgate_gateway.audit.unauthenticated import UnauthenticatedLog
from callgate_gateway.auth.tokens import Tokens
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Unavailable, unavailable
from callgate_gateway.core.pacing import paced
from callgate_gateway.guards.approvals import Inbox
from callgate_gateway.guards.halts import Halts
from callgate_gateway.guards.ledger import Ledger
from callgate_gateway.pipeline.builtin_tools import Builtins
from callgate_gateway.pipeline.executor import Pipeline
from callgate_gateway.pipeline.poller import StatePoller
from callgate_gateway.pipeline.reload import Reloader
from callgate_gateway.pipeline.sender import Sender
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_gateway.resilience.breaker import Circuits
from callgate_gateway.resilience.bulkhead import Bulkhead
from callgate_gateway.runs.access import in_scope
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.runs.results import ResultStore
from callgate_gateway.runs.store import RunStore
from callgate_gateway.store.opening import open_store
from callgate_gateway.store.protocol import Store
from callgate_gateway.telemetry.observer import Observer
from callgate_gateway.upstreams.pins import Pins
from callgate_registry.tool import Tool

T = TypeVar("T")

_REVIEW_THREADS = 4


class Gateway:
    def __init__(
        self, snapshots: SnapshotManager, store: Store, audit: AuditLog, state_folder: Path, clock: Clock
    ) -> None:
        self.state_folder = state_folder
        self.snapshots = snapshots
        self.store = store
        self.audit = audit
        self.clock = clock
        self.fingerprints = Fingerprints(store)
        self.tokens = Tokens(clock)
        self.unauthenticated = UnauthenticatedLog(audit, clock)
        self.events = Events(audit, lambda: snapshots.snapshot.redactor, clock)
        self.observer = Observer(snapshots.snapshot, clock)
        self.observer.webhooks.keep_in(store, audit.chain)
        self.observer.follow(snapshots.snapshot)
        self.events.listeners.append(self.observer.hear)
        snapshots.listeners.append(lambda: self.observer.follow(snapshots.snapshot))
        self.circuits = Circuits(clock, self.events.record_soon)
        self.reloader = Reloader(snapshots, self.events, state_folder)
        self.halts = Halts(store)
        self.poller = StatePoller(self.halts, self.fingerprints, snapshots, shared=store.shared)
        self.inbox = Inbox(store, clock)
        self.runs, shelf = RunStore(store, clock), ResultStore(store)
        ledger = Ledger(store, self.fingerprints, self.inbox, self.runs, self.events, clock)
        sender = Sender(self.circuits, self.poller.halted, clock, random.random)
        self._pipeline = Pipeline(
            ledger,
            audit,
            self.halts,
            self.poller,
            Bulkhead(),
            self.circuits,
            sender,
            Builtins(self.runs, shelf),
            shelf,
            clock,
            self.observer,
        )
        self.shipper: Shipper | None = None
        self.stopping = False
        # Threads of their own, so that a slow review cannot hold up the syncing of an intent.
        self.reviewers = ThreadPoolExecutor(_REVIEW_THREADS, "review")
        self._in_flight = 0
        self._idle = asyncio.Event()

    @property
    def in_flight(self) -> int:
        return self._in_flight

    async def call(self, call: Call) -> None:
        """Never cancel this; use `call.abandon()`."""
        self._in_flight += 1
        try:
            if self._in_flight > self.snapshots.snapshot.deployment.settings.concurrency:
                call.error = call.error or unavailable("the gateway is handling as many calls as it can")
            elif call.tool_name not in self.snapshots.snapshot.tools:
                await self.snapshots.first_listings()
            await self._pipeline.run(call, self.snapshots.snapshot)
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    async def tools_for(self, agent: Agent, run_id: str) -> list[Tool]:
        await self.snapshots.first_listings()
        scope = await self.runs.scope(agent.name, run_id)
        snapshot = self.snapshots.snapshot
        tools = paced(snapshot.tools.values())
        return [tool async for tool in tools if snapshot.offers(agent, tool) and in_scope(scope, tool)]

    async def read_audit(self, query: Callable[[AuditReader], T]) -> T:
        """Off the event loop, so that review never delays a call."""

        def run() -> T:
            with AuditReader(self.state_folder, self.snapshots.snapshot.deployment.settings.audit.database) as reader:
                return query(reader)

        return await asyncio.get_running_loop().run_in_executor(self.reviewers, run)

    async def drain(self) -> None:
        while self._in_flight:
            self._idle.clear()
            await self._idle.wait()

    async def problems(self) -> list[str]:
        """Why calls cannot be served now, if they cannot."""
        if self.stopping:
            return ["the gateway is stopping"]
        return [problem for problem in (await self.store.problem(), self.audit.problem) if problem]


@asynccontextmanager
async def open_gateway(deployment: Deployment, clock: Clock | None = None) -> AsyncIterator[Gateway]:
    """Raises InvalidDeployment or CannotStart."""
    clock = clock or Clock()
    state = deployment.opens or deployment.state()
    folder = state.folder
    async with AsyncExitStack() as stack:
        snapshots = SnapshotManager(deployment, clock)
        stack.push_async_callback(snapshots.close)
        for upstream in snapshots.snapshot.upstreams.values():
            await upstream.file_read()
        snapshots.require_sound()
        state.check()
        store = await stack.enter_async_context(open_store(state.store, deployment.folder, folder, clock))
        snapshots.session_history.store = store
        snapshots.hold_to(Pins(store))
        database = deployment.settings.audit.database
        if shipper := Shipper(folder, database) if database else None:
            stack.push_async_callback(shipper.close)  # After the log closes, so that its last records go too.
        audit = AuditLog(folder)
        stack.push_async_callback(audit.close)
        await audit.start()
        state.remember()
        if shipper:
            shipper.start(audit.chain)
        gateway = Gateway(snapshots, store, audit, folder, clock)
        gateway.shipper = shipper
        stack.callback(gateway.reviewers.shutdown, wait=False, cancel_futures=True)
        stack.push_async_callback(gateway.observer.close)
        stack.push_async_callback(gateway.events.close)
        with suppress(Unavailable):  # It then starts unready, and says why.
            await gateway.poller.refresh()
            if store.shared:
                state.check_redis(gateway.fingerprints.of("store"))
        if store.shared:
            stack.callback(asyncio.create_task(gateway.poller.follow()).cancel)
        stack.callback(gateway.tokens.close)
        stack.push_async_callback(gateway.drain)
        stack.callback(asyncio.create_task(gateway.reloader.watch()).cancel)
        yield gateway
