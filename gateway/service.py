"""A running gateway: its parts, put together, started and stopped."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from gateway.audit.log import AuditLog
from gateway.audit.reader import AuditReader
from gateway.audit.shipping import Shipper
from gateway.audit.strangers import Strangers
from gateway.builtin_tools import Builtins
from gateway.call import Call
from gateway.clock import Clock
from gateway.config.deployment import Deployment
from gateway.errors import Unavailable, unavailable
from gateway.events import Events
from gateway.fleet import Follower
from gateway.guards.approvals import Inbox
from gateway.guards.fingerprints import Fingerprints
from gateway.guards.halts import Halts
from gateway.guards.ledger import Ledger
from gateway.identity import Agent
from gateway.live import Live
from gateway.pacing import paced
from gateway.pins import Pins
from gateway.pipeline import Pipeline
from gateway.reloading import Reloader
from gateway.resilience.breaker import Circuits
from gateway.resilience.capacity import Capacity
from gateway.resilience.sender import Sender
from gateway.runs.access import in_scope
from gateway.runs.book import RunBook
from gateway.runs.shelf import Shelf
from gateway.store.opening import open_store
from gateway.store.protocol import Store
from gateway.telemetry.observer import Observer
from gateway.tokens import Tokens
from tool_registry.tool import Tool

T = TypeVar("T")

_REVIEW_THREADS = 4


class Gateway:
    def __init__(self, live: Live, store: Store, audit: AuditLog, state_folder: Path, clock: Clock) -> None:
        self.state_folder = state_folder
        self.live = live
        self.store = store
        self.audit = audit
        self.clock = clock
        self.fingerprints = Fingerprints(store)
        self.tokens = Tokens(clock)
        self.strangers = Strangers(audit, clock)
        self.events = Events(audit, lambda: live.snapshot.redactor, clock)
        self.observer = Observer(live.snapshot, clock)
        self.observer.webhooks.keep_in(store, audit.chain)
        self.observer.follow(live.snapshot)
        self.events.listeners.append(self.observer.hear)
        live.listeners.append(lambda: self.observer.follow(live.snapshot))
        self.circuits = Circuits(clock, self.events.record_soon)
        self.reloader = Reloader(live, self.events, state_folder)
        self.halts = Halts(store)
        self.follower = Follower(self.halts, self.fingerprints, live, shared=store.shared)
        self.inbox = Inbox(store, clock)
        self.runs, shelf = RunBook(store, clock), Shelf(store)
        ledger = Ledger(store, self.fingerprints, self.inbox, self.runs, self.events, clock)
        sender = Sender(self.circuits, self.follower.halted, clock, random.random)
        self._pipeline = Pipeline(
            ledger,
            audit,
            self.halts,
            self.follower,
            Capacity(),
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
            if self._in_flight > self.live.snapshot.deployment.settings.concurrency:
                call.error = call.error or unavailable("the gateway is handling as many calls as it can")
            elif call.tool_name not in self.live.snapshot.tools:
                await self.live.first_listings()
            await self._pipeline.run(call, self.live.snapshot)
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    async def tools_for(self, agent: Agent, run_id: str) -> list[Tool]:
        await self.live.first_listings()
        scope = await self.runs.scope(agent.name, run_id)
        snapshot = self.live.snapshot
        tools = paced(snapshot.tools.values())
        return [tool async for tool in tools if snapshot.offers(agent, tool) and in_scope(scope, tool)]

    async def read_audit(self, query: Callable[[AuditReader], T]) -> T:
        """Off the event loop, so that review never delays a call."""

        def run() -> T:
            with AuditReader(self.state_folder, self.live.snapshot.deployment.settings.audit.database) as reader:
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
        live = Live(deployment, clock)
        stack.push_async_callback(live.close)
        for upstream in live.snapshot.upstreams.values():
            await upstream.file_read()
        live.require_sound()
        state.check()
        store = await stack.enter_async_context(open_store(state.store, deployment.folder, folder, clock))
        live.session_history.store = store
        live.hold_to(Pins(store))
        database = deployment.settings.audit.database
        if shipper := Shipper(folder, database) if database else None:
            stack.push_async_callback(shipper.close)  # After the log closes, so that its last records go too.
        audit = AuditLog(folder)
        stack.push_async_callback(audit.close)
        await audit.start()
        state.remember()
        if shipper:
            shipper.start(audit.chain)
        gateway = Gateway(live, store, audit, folder, clock)
        gateway.shipper = shipper
        stack.callback(gateway.reviewers.shutdown, wait=False, cancel_futures=True)
        stack.push_async_callback(gateway.observer.close)
        stack.push_async_callback(gateway.events.close)
        with suppress(Unavailable):  # It then starts unready, and says why.
            await gateway.follower.refresh()
            if store.shared:
                state.check_redis(gateway.fingerprints.of("store"))
        if store.shared:
            stack.callback(asyncio.create_task(gateway.follower.follow()).cancel)
        stack.callback(gateway.tokens.close)
        stack.push_async_callback(gateway.drain)
        stack.callback(asyncio.create_task(gateway.reloader.watch()).cancel)
        yield gateway
