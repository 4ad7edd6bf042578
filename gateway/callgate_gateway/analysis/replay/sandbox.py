"""The real gateway on a store and a log of its own, with upstreams that answer from a recording."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from callgate_gateway.analysis.replay.recording import Answers, delivery_of
from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.records import CallRecord, EventRecord
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.config.telemetry import TelemetrySettings
from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.pipeline.snapshot import Snapshot, is_chosen
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_gateway.store.opening import open_store
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault
from callgate_gateway.upstreams.mcp.context import gateway_files
from callgate_gateway.upstreams.pins import Entry
from callgate_gateway.upstreams.upstream import Upstream
from callgate_registry.mcp_import import Imported, import_mcp
from callgate_registry.tool import Tool

_PURPOSE = ContextVar[str | None]("purpose", default=None)

Send = Callable[[Tool, Attempt], Awaitable[Delivery]]


class RecordedTime(Clock):
    def __init__(self) -> None:
        self.time = 0.0

    def now(self) -> float:
        return self.time

    monotonic = now

    async def sleep(self, seconds: float) -> None:
        self.time += seconds
        await asyncio.sleep(0)


class Playback:
    """Answers for the tools, and notes what became of one step."""

    def __init__(self, clock: RecordedTime, others: list[CallRecord]) -> None:
        self._clock = clock
        self._others = Answers(others)
        self.begin([])

    def begin(self, calls: list[CallRecord]) -> None:
        self._own = Answers(calls)
        self.used: list[CallRecord] = []
        self.unanswered: list[tuple[str, str | None]] = []  # The tool and purpose of attempts that are not on record.
        self.records: list[CallRecord] = []  # What the sandbox recorded.

    async def send(self, tool: Tool, attempt: Attempt) -> Delivery:
        wanted = tool.name, _PURPOSE.get()
        if (found := self._own.take(*wanted) or self._others.take(*wanted)) is None:
            self.unanswered.append(wanted)
            return Delivery(fault=Fault.NO_SESSION, cause="its answer is not on record")
        call, tried = found
        self.used.append(call)
        attempt.sent = call.executed != "no"
        seconds = tried.duration_ms / 1000
        self._clock.time += min(seconds, tool.settings.timeout)
        is_late = seconds > tool.settings.timeout + 0.1  # A timer fires a little after its time.
        return Delivery(fault=Fault.TIMEOUT) if is_late and not tried.asked else delivery_of(tool, call, tried)


class _RecordedUpstream(Upstream):
    """It opens no connection, starts no process and has no credentials."""

    send: Send
    pinned: list[Entry] | None

    async def first_contact(self) -> None:
        await self.file_read()

    def imported(self) -> Imported | None:
        if self.pinned is None:
            return super().imported()
        chosen = [tool for tool in self.pinned if is_chosen(tool["name"], self.settings)]
        return import_mcp(self.name, chosen, trust_hints=self.settings.trust_hints)

    def sender_for(self, tool: Tool) -> Callable[[Attempt], Awaitable[Delivery]]:
        return partial(self.send, tool)


class _Snapshots(SnapshotManager):
    def __init__(self, deployment: Deployment, clock: Clock, send: Send, pinned: dict[str, list[Entry]]) -> None:
        self._send, self._pinned = send, pinned
        super().__init__(deployment, clock)

    def _connect(self, name: str, deployment: Deployment) -> Upstream:
        upstream = _RecordedUpstream(name, deployment.settings.upstreams[name], None, deployment.folder, lambda: None)
        upstream.send, upstream.pinned = self._send, self._pinned.get(name)
        if upstream.document and upstream.document.is_file:
            upstream.document.start(gateway_files(deployment))
        return upstream


class _Log(AuditLog):
    playback: Playback

    async def end(self, record: CallRecord | EventRecord) -> None:
        if isinstance(record, CallRecord):
            self.playback.records.append(record)
        await super().end(record)


class _Gateway(Gateway):
    async def execute(self, call: Call, snapshot: Snapshot) -> Outcome:
        earlier = _PURPOSE.set(call.purpose)
        try:
            return await super().execute(call, snapshot)
        finally:
            _PURPOSE.reset(earlier)


@asynccontextmanager
async def open_sandbox(
    deployment: Deployment, pinned: dict[str, list[Entry]], clock: RecordedTime, playback: Playback
) -> AsyncIterator[Gateway]:
    """`pinned` has the tools of MCP servers, by upstream. The caller must look at the snapshot's problems."""
    own_log = deployment.settings.audit.model_copy(update={"database": None})  # Or it would look its calls up there.
    silent = deployment.settings.model_copy(update={"webhooks": {}, "telemetry": TelemetrySettings(), "audit": own_log})
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="callgate-replay-")))
        snapshots = _Snapshots(dataclasses.replace(deployment, settings=silent), clock, playback.send, pinned)
        stack.push_async_callback(snapshots.close)
        for upstream in snapshots.snapshot.upstreams.values():
            await upstream.file_read()
        snapshots.rebuild()
        store = await stack.enter_async_context(open_store(None, deployment.folder, folder, clock))
        snapshots.vault.keep_in(store, folder)
        stack.push_async_callback(snapshots.vault.close)
        audit = _Log(folder)
        audit.playback = playback
        stack.push_async_callback(audit.close)
        gateway = _Gateway(snapshots, store, audit, folder, clock)
        stack.callback(gateway.reviewers.shutdown)
        stack.push_async_callback(gateway.observer.close)
        stack.push_async_callback(gateway.events.close)
        stack.callback(gateway.waiting.stop)
        await gateway.poller.refresh()
        yield gateway
