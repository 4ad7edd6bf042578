"""Rolling a run back: its writes and its children's, newest first, as far as a step, a call or the start."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Code, Error, Executed, Refused, Unavailable, shorten
from callgate_gateway.core.pacing import paced
from callgate_gateway.core.run import Run
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.guards.guard import Services
from callgate_gateway.guards.loops import history
from callgate_gateway.pipeline.rollback_lease import Hold, patiently
from callgate_gateway.pipeline.rollback_write import Left, Stops, Undoer
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.resilience.retry import backoff_seconds
from callgate_gateway.runs import journal, plans, record, undo_log
from callgate_gateway.runs.store import existing
from callgate_gateway.runs.undo_log import Entry, State
from callgate_gateway.runs.undo_report import Asker, Item, Report, RollbackRequest
from callgate_gateway.store.protocol import Transaction

_PAGE = 50  # Entries read in one transaction, during which nothing else runs.
_LISTED_IN_EVENT = 20

_STOPPED = "The rollback stops at the write in `failed`, and older writes still stand. Stop and tell the user."
_ASK_AGAIN = "The rollback stops at the write in `failed`. Ask again once its cause has passed, or tell the user."
_LEFT = "The writes are not all undone: those in `cannot_undo` still stand, or may. Tell the user."


@dataclass
class _Span:
    """The writes to go back through, newest first."""

    entries: list[Entry]
    position: str = ""  # The id after which a plan's steps are reopened.
    has_expired: bool = False


@dataclass(frozen=True)
class Rollbacks:
    services: Services
    snapshot: Callable[[], Snapshot]
    is_stopping: Callable[[], bool]
    running: BackgroundTasks = field(default_factory=BackgroundTasks)

    async def roll_back(self, asker: Asker, run_id: str, request: RollbackRequest) -> Report:
        """Raises Refused. Whatever stops it, asking again goes on from there."""
        try:
            # A task of its own, so that nothing cancels a call that it has sent.
            return await asyncio.shield(self.running.spawn(self._roll_back(asker, run_id, request)))
        except Unavailable:
            message = "The rollback did not finish: the gateway cannot reach its store."
            advice = "Wait a moment, then ask again. Nothing is undone twice."
            raise Refused(Error(Code.GATEWAY_UNAVAILABLE, message, advice, Executed.UNKNOWN, True, 1)) from None

    async def _roll_back(self, asker: Asker, run_id: str, request: RollbackRequest) -> Report:
        services, agent = self.services, asker.agent
        lineage = await services.store.transact(agent, lambda txn: record.lineage_of(txn, existing(txn, run_id).id))
        report = Report(run_id, request.to, request.dry_run)
        if request.dry_run:
            span = await self._span(agent, lineage, request)
            await self._go_back(Undoer(services, asker, lineage[-1], None), span, request, report)
            return report
        hold = Hold(services.store, agent, lineage, services.clock.now())
        undoer = Undoer(services, asker, lineage[-1], hold)
        async with hold.taken():
            span = await self._span(agent, lineage, request)
            await self._await_open_writes(agent, lineage[-1], span)
            about = {"agent": agent, "run_id": run_id, "to": request.to}
            await services.events.record("rollback_started", asker.operator, about)
            try:
                await self._go_back(undoer, span, request, report)
                undoer.reopened += await services.store.transact(agent, partial(_finish, span, report), sync=True)
            finally:
                report.reopened = list(dict.fromkeys(undoer.reopened))
                await services.events.record("rollback_ended", asker.operator, about | _summary(report))
        return report

    async def _go_back(self, undoer: Undoer, span: _Span, request: RollbackRequest, report: Report) -> None:
        report.remaining, skipped = len(span.entries), set(request.skip)
        async for entry in paced(span.entries):
            report.remaining -= 1
            try:
                if entry.call_id in skipped:
                    raise Left(Item.of(entry, "skipped", "It was left as it is, as asked."))
                if self.is_stopping():
                    raise Stops(Item.of(entry, "gateway_unavailable", "The gateway is stopping.", retryable=True))
                if self._is_open(entry):
                    raise Left(Item.of(entry, "in_doubt", "It is still running."))
                if entry.state is State.ADMITTED:
                    await undoer.cancel(entry)
                elif item := await self._undo(undoer, entry):
                    report.undone.append(item)
            except Left as left:
                report.cannot_undo.append(left.item)
            except Stops as stop:
                report.failed.append(_naming_overlap(stop.item, entry, span))
                report.next_step = _ASK_AGAIN if stop.item.retryable else _STOPPED
                return
        if span.has_expired:
            message = "Writes from more than 30 days ago are no longer kept."
            report.cannot_undo.append(
                Item("", report.run_id, "", timestamp(undoer.root.created), reason="expired", message=message)
            )
        report.complete, report.next_step = not report.cannot_undo, _LEFT if report.cannot_undo else None

    async def _undo(self, undoer: Undoer, entry: Entry) -> Item | None:
        """Tries again after a passing failure, from what is stored and with every check, as a new request would."""
        services, clock, root = self.services, self.services.clock, undoer.root
        began, failures, number = clock.monotonic(), 0, entry.number
        while True:
            snapshot = self.snapshot()
            try:
                return await undoer.undo(entry, snapshot)
            except Stops as stop:
                undoing, failures = snapshot.tools.get(stop.item.undo_tool or ""), failures + 1
                if stop.again_after is None or undoing is None or failures >= undoing.settings.retry.attempts:
                    raise
                wait = max(backoff_seconds(undoing.settings.retry, failures, random.random()), stop.again_after)
                if clock.monotonic() + wait >= began + undoing.settings.timeout:
                    raise
                await clock.sleep(wait)
                stored = await services.store.transact(undoer.agent, lambda txn: undo_log.load(txn, root, number))
                if stored is None or stored.state in (State.VOID, State.UNDONE) or self.is_stopping():
                    raise
                entry = stored

    async def _span(self, agent: str, lineage: list[Run], request: RollbackRequest) -> _Span:
        span = await self._writes_after(agent, lineage, request.to)
        for call_id in set(request.skip) - {entry.call_id for entry in span.entries}:
            # One that has been settled since is no slip.
            if not await self._is_call_of(agent, lineage[0].id, call_id):
                message = f'"{shorten(call_id)}", in skip, is no call of this run.'
                raise Refused(Error(Code.NOT_FOUND, message, "Name a call_id that a dry run lists."))
        return span

    async def _writes_after(self, agent: str, lineage: list[Run], to: str | None) -> _Span:
        store, run_id, root = self.services.store, lineage[0].id, lineage[-1]

        def bounds(txn: Transaction) -> tuple[int, str | None, int | None]:
            position = plans.position_of(txn, run_id, to) if to else None
            length = undo_log.head_of(txn, root).length
            return (length, position.id, position.writes) if position else (length, None, None)

        def page(numbers: range, txn: Transaction) -> list[Entry | None]:
            return [undo_log.load(txn, root, number) for number in numbers]

        length, position, mark = await store.transact(agent, bounds)
        span, numbers = _Span([], position or to or ""), range(length, mark or 0, -1)
        async for start in paced(range(0, len(numbers), _PAGE)):
            for entry in await store.transact(agent, partial(page, numbers[start : start + _PAGE])):
                if entry is None:
                    span.has_expired = True
                elif run_id in entry.runs and entry.call_id == to:
                    return span
                elif run_id in entry.runs and entry.state not in (State.VOID, State.UNDONE):
                    span.entries.append(entry)
        if to and mark is None:
            # It is no write, so it has no place in the log, and only its time says which writes came later.
            if not await self._is_call_of(agent, run_id, to):
                message = f'"{shorten(to)}" is neither a finished step nor a call of this run.'
                advice = "Name a finished step or a call_id from gate_status, or leave `to` out to undo the whole run."
                raise Refused(Error(Code.NOT_FOUND, message, advice))
            span.entries = [entry for entry in span.entries if entry.call_id > span.position]
            span.has_expired = span.has_expired and undo_log.is_past_keeping(span.position, self.services.clock.now())
        return span

    async def _is_call_of(self, agent: str, run_id: str, call_id: str) -> bool:
        # The latest steps come first, since another replica's records may not have reached the audit log.
        if any(step.call_id == call_id for step in await self.services.runs.recent_steps(agent, run_id)):
            return True
        call = await self.services.read_audit(lambda log: log.call(call_id))
        if call is None or call.agent != agent:
            return False
        above = await self.services.store.transact(agent, lambda txn: record.lineage_of(txn, call.run_id))
        return any(run.id == run_id for run in above)

    async def _await_open_writes(self, agent: str, root: Run, span: _Span) -> None:
        """They were admitted before the lease was taken. An undo that overtook one would be overwritten by it."""

        async def ended(number: int) -> Entry | None:
            entry = await self.services.store.transact(agent, lambda txn: undo_log.load(txn, root, number))
            return entry if entry and not self._is_open(entry) else None

        waited = False
        for entry in span.entries:
            if entry.running_until:
                await patiently(partial(ended, entry.number), f"its call {entry.call_id} is still running")
                waited = True
        if waited:  # An ending write may also have settled an older one that it resent.
            stale = [entry.number for entry in span.entries if entry.state in (State.ADMITTED, State.SENT)]
            fresh = {number: await ended(number) for number in stale}
            entries = (fresh.get(entry.number) or entry for entry in span.entries)
            span.entries = [entry for entry in entries if entry.state is not State.VOID]

    def _is_open(self, entry: Entry) -> bool:
        services = self.services
        return journal.still_running(
            entry, services.clock.now(), shared=services.store.shared, open_here=services.callers
        )


def _naming_overlap(item: Item, entry: Entry, span: _Span) -> Item:
    """Writes that ran at once may have reached the service in either order."""
    overlapping = (each for each in span.entries if each.number < entry.number and each.ended > entry.time)
    if item.reason == "conflict" and (other := next(overlapping, None)):
        hint = f"The run's own call {other.call_id} ran at the same time. If that made the change, skip this write."
        item.message = f"{item.message} {hint}"
    return item


def _finish(span: _Span, report: Report, txn: Transaction) -> list[str]:
    for run_id in {item.run_id for item in report.undone}:
        history.note_rollback(txn, run_id)
    return [] if report.failed else plans.reopen_after(txn, report.run_id, span.position)


def _summary(report: Report) -> dict[str, Any]:
    counts = {"undone": len(report.undone), "cannot_undo": len(report.cannot_undo), "remaining": report.remaining}
    listed = {"failed": report.failed, "left": report.cannot_undo[:_LISTED_IN_EVENT], "reopened": report.reopened}
    return {"complete": report.complete, **counts, **msgspec.to_builtins(listed)}
