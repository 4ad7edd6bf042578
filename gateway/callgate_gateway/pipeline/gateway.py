"""A running gateway: its parts, put together, started and stopped."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from callgate_gateway import guards
from callgate_gateway.audit.events import Events
from callgate_gateway.audit.index import CatchingUp
from callgate_gateway.audit.indexes import Indexer
from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.retention import Pruner
from callgate_gateway.audit.shipping import Shipper
from callgate_gateway.audit.unauthenticated import UnauthenticatedLog
from callgate_gateway.audit.verifier import Verifier
from callgate_gateway.auth.tokens import Tokens
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.core.call import Agent, Api, Call, Caller, Purpose
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Refused, Unavailable, unavailable
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.pacing import paced
from callgate_gateway.guards.access import UNKNOWN_TOOL
from callgate_gateway.guards.guard import Services
from callgate_gateway.guards.halt import KillSwitch
from callgate_gateway.pipeline.approval_wait import ApprovalWait
from callgate_gateway.pipeline.authorizing import Authorizer
from callgate_gateway.pipeline.background import Background
from callgate_gateway.pipeline.chain import NO_STORE, Chain
from callgate_gateway.pipeline.executor import Executor
from callgate_gateway.pipeline.offers import Offers
from callgate_gateway.pipeline.operator_keys import OperatorKeys
from callgate_gateway.pipeline.planning import Planning
from callgate_gateway.pipeline.poller import StatePoller
from callgate_gateway.pipeline.reload import Reloader
from callgate_gateway.pipeline.rollback import Rollbacks
from callgate_gateway.pipeline.sender import Sender
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_gateway.pipeline.user_listings import UserListings
from callgate_gateway.pipeline.users import user_of
from callgate_gateway.pipeline.versions import Versions
from callgate_gateway.resilience.breaker import Circuits
from callgate_gateway.resilience.bulkhead import NO_POOLS, Bulkhead
from callgate_gateway.runs.approvals import Inbox
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.runs.halts import Halts
from callgate_gateway.runs.inheritance import in_scope
from callgate_gateway.runs.results import ResultStore
from callgate_gateway.runs.store import RunStore
from callgate_gateway.runs.waiting import Waiting
from callgate_gateway.store.opening import open_store
from callgate_gateway.store.protocol import Store
from callgate_gateway.store.wakeups import Wakeups
from callgate_gateway.telemetry.observer import Observer
from callgate_gateway.upstreams.pins import Pins
from callgate_registry.builtin import WAIT
from callgate_registry.offering import Offering
from callgate_registry.tool import Tool

log = logging.getLogger("callgate")

T = TypeVar("T")

_INDEX_WAIT_SECONDS = 2
_REVIEW_THREADS = 4
_MAX_CHAINS = 10_000
_DRAIN_SECONDS = 0.005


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
        self.unauthenticated = UnauthenticatedLog(
            audit, lambda: (snapshots.snapshot.redactor, snapshots.snapshot.deployment.version), clock
        )
        self.events = Events(audit, lambda: snapshots.snapshot.redactor, clock)
        self.observer = Observer(snapshots.snapshot.deployment, clock)
        self.observer.webhooks.keep_in(store, audit.chain)
        self._follow_snapshot()
        self.events.listeners.append(self.observer.hear)
        snapshots.listeners.append(self._follow_snapshot)
        self.circuits = Circuits(clock, self.events.record_soon)
        self.operator_keys = OperatorKeys(store, snapshots)
        self.versions = Versions(store, self.events)
        self.reloader = Reloader(snapshots, self.events, self.versions, state_folder)
        self.waiting = Waiting(Wakeups(store), clock, lambda: snapshots.snapshot.deployment.settings.approvals)
        self.halts = Halts(store, self.waiting.wakeups.wake_all)
        self.poller = StatePoller(self.halts, self.fingerprints, snapshots, shared=store.shared)
        self.inbox, results = Inbox(store, self.waiting), ResultStore(store)
        self.runs = RunStore(store, self.fingerprints, self.waiting.wakeups)
        self._callers: dict[str, Caller] = {}
        for_guards = self.fingerprints, self.halts, self.inbox, self.runs, results, self.circuits, self.events
        for_undoing = lambda: snapshots.vault.local_key, lambda *asked: self.rollbacks.roll_back(*asked)
        self._services = Services(
            store, audit, clock, *for_guards, self.waiting, self.read_audit, self._callers, self.execute, *for_undoing
        )
        self.rollbacks: Rollbacks = Rollbacks(self._services, lambda: snapshots.snapshot, lambda: self.stopping)
        self._bulkhead = Bulkhead()
        self.authorizer = Authorizer()
        self._user_listings = UserListings(snapshots, self.authorizer, self.halts)
        sender = Sender(self.halts, self.poller, clock, self.authorizer)
        parts = self.poller, sender, self.observer, self.authorizer, ApprovalWait(self._services, snapshots)
        self._executor = Executor(self._chain_for, self._services, *parts)
        self.background = Background(self._services, lambda: snapshots.snapshot)
        self.offers = Offers(snapshots, self._services, self._executor.call)
        self.shipper: Shipper | None = None
        self.pruner = Pruner(state_folder, audit, lambda: snapshots.snapshot.deployment.settings.audit, clock)
        database = snapshots.snapshot.deployment.settings.audit.database
        self.verifier = Verifier(state_folder, audit.chain, database, store, clock)
        self.stopping = False
        # Threads of their own, so that a slow review cannot hold up the syncing of an intent.
        self.reviewers = ThreadPoolExecutor(_REVIEW_THREADS, "review")

    @property
    def in_flight(self) -> int:
        return len(self._callers)

    def call(self, call: Call) -> Coroutine[Any, Any, Outcome]:
        snapshot = self.snapshots.snapshot
        if call.tool_name not in snapshot.tools:
            return self._call_unlisted(call)
        if call.prefer or call.tool_name == WAIT or snapshot.tools[call.tool_name].background:
            return self.background.call(call, snapshot)
        return self._executor.call(call, snapshot)

    def execute(self, call: Call, snapshot: Snapshot) -> Coroutine[Any, Any, Outcome]:
        """For the gateway's own calls, which keep their parent's snapshot."""
        return self._executor.call(call, snapshot)

    async def _call_unlisted(self, call: Call) -> Outcome:
        if call.method:
            return await self.offers.call(call)
        await self.snapshots.first_listings()
        sign_in = None
        try:
            if not call.error and call.tool_name not in self.snapshots.snapshot.tools:
                sign_in = await self._user_listings.before_call(call)
        except Refused as refusal:
            call = replace(call, error=refusal.error)
        except Unavailable:
            call = replace(call, error=unavailable(NO_STORE))
        except Exception:  # It must still be answered and recorded.
            log.exception("The tools of a user could not be listed")
            call = replace(call, error=unavailable("the gateway failed while finding the tool"))
        if sign_in is None and call.tool_name in self.snapshots.snapshot.tools:
            return await self.call(call)
        return await self._executor.call(call, self.snapshots.snapshot, sign_in)

    def _chain_for(self, call: Call, snapshot: Snapshot, unlisted: Tool | None) -> Chain:
        agent, tool = snapshot.policy.as_seen(call.agent), unlisted or snapshot.tools.get(call.tool_name, UNKNOWN_TOOL)
        key = agent, tool, call.purpose, call.caller.may_detach
        if (chain := snapshot.chains.pop(key, None)) is None:
            settings, has_siblings = (
                snapshot.deployment.settings,
                snapshot.tool_counts[tool.upstream] + bool(unlisted) > 1,
            )
            pools = self._bulkhead.pools(agent.name, tool, settings, has_siblings=has_siblings)
            chosen = (KillSwitch,) if unlisted else guards.GUARDS  # The tool for signing in calls no upstream.
            if isinstance(unlisted, Offering):
                chosen = guards.OFFERING_GUARDS[unlisted.method]
            elif call.purpose:
                chosen = guards.CHILD_GUARDS[call.purpose]
                pools = pools if call.purpose is Purpose.UNDO else NO_POOLS  # Its parent holds a place for it.
            context = snapshot.context(agent, tool, self._services, call.purpose)
            chain = Chain(chosen, dataclasses.replace(context, may_detach=call.caller.may_detach), pools)
            if chain.is_broken:
                return chain
            if len(snapshot.chains) >= _MAX_CHAINS:
                snapshot.chains.popitem(last=False)
        snapshot.chains[key] = chain
        return chain

    def _follow_snapshot(self) -> None:
        self.snapshots.vault.follow(self.snapshots.snapshot.deployment)
        self.observer.follow(self.snapshots.snapshot.deployment, self.snapshots.snapshot.entries)

    async def tools_for(self, agent: Agent, run_id: str) -> list[Tool]:
        await self.snapshots.first_listings()
        sign_ins = await self._user_listings.before_listing(agent, run_id)
        scope = await self.runs.scope(agent.name, run_id)
        snapshot = self.snapshots.snapshot
        tools = paced(snapshot.tools.values())
        return [tool async for tool in tools if snapshot.offers(agent, tool) and in_scope(scope, tool)] + sign_ins

    async def planning(self, agent: Agent, run_id: str) -> Planning:
        """For a harness, which needs no grant of the built-in tools."""
        await self.snapshots.first_listings()
        snapshot = self.snapshots.snapshot
        asking = Call(agent, Api("http"), "", run_id=run_id, user=user_of(snapshot, agent))
        return Planning(asking, snapshot, self._services)

    async def read_audit(self, query: Callable[[AuditReader], T]) -> T:
        """Off the event loop, so that review never delays a call."""

        def run() -> T:
            with AuditReader(self.state_folder, self.snapshots.snapshot.deployment.settings.audit.database) as reader:
                reader.source.patience = _INDEX_WAIT_SECONDS
                return query(reader)

        return await asyncio.get_running_loop().run_in_executor(self.reviewers, run)

    async def review_audit(self, query: Callable[[AuditReader], T]) -> T:
        """Raises only Unavailable, whichever database is behind the log and however it fails."""
        try:
            return await self.read_audit(query)
        except CatchingUp:
            raise
        except Exception as error:
            log.warning("The audit log could not be read", exc_info=True)
            raise Unavailable(f"the audit log cannot be read ({error})") from error

    async def drain(self) -> None:
        while self.rollbacks.running or self.background.running or self._callers:
            await asyncio.sleep(_DRAIN_SECONDS)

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
        snapshots.vault.expect_store()
        snapshots.vault.follow(deployment)
        stack.push_async_callback(snapshots.close)
        for upstream in snapshots.snapshot.upstreams.values():
            await upstream.file_read()
        snapshots.require_sound()
        state.check()
        store = await stack.enter_async_context(open_store(state.store, deployment.folder, folder, clock))
        snapshots.session_history.store = store
        snapshots.vault.keep_in(store, folder)
        stack.push_async_callback(snapshots.vault.close)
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
        stack.push_async_callback(gateway.operator_keys.close)
        await asyncio.gather(gateway.operator_keys.start(), gateway.versions.start(deployment))
        if store.shared:
            stack.callback(asyncio.create_task(gateway.poller.follow()).cancel)
            stack.callback(asyncio.create_task(gateway.background.show_life()).cancel)
        stack.callback(gateway.tokens.close)
        stack.push_async_callback(gateway.offers.close)
        stack.push_async_callback(gateway.drain)
        stack.callback(gateway.waiting.stop)
        stack.callback(asyncio.create_task(gateway.reloader.watch()).cancel)
        gateway.pruner.start()
        stack.push_async_callback(gateway.pruner.close)
        (indexer := Indexer(folder, database)).start()
        stack.push_async_callback(indexer.close)
        stack.push_async_callback(gateway.verifier.close)
        yield gateway
