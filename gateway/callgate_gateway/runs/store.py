"""Opening, changing and reading runs, on behalf of harnesses, built-in tools and operators."""

from collections.abc import Callable
from typing import Any

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, Agent, new_id
from callgate_gateway.core.errors import Code, Error, Refused, conflict, not_found, shorten
from callgate_gateway.core.run import ENDED, KEEP_SECONDS, Budget, Run, Status
from callgate_gateway.policy.files import Limit
from callgate_gateway.runs import duplicates, groups, inheritance, journal, meters, plans, record
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.runs.provenance import History
from callgate_gateway.runs.record import MAX_DEPTH
from callgate_gateway.runs.report import Memory, StatusReport, read_memory
from callgate_gateway.runs.waiting import run_signal
from callgate_gateway.store.protocol import Store, Transaction
from callgate_gateway.store.wakeups import Wakeups

MAX_MEMORY_BYTES = 64 * 1024
_MAX_NARROWINGS = 16
_MAX_CONSTRAINT_CHARS = 4000


class Opening(msgspec.Struct, frozen=True):
    """What a run is opened with. Opening it again can only narrow it."""

    run_id: str
    goal: str | None = None
    constraints: list[str] = []
    tools: list[str] | None = None
    parent: str | None = None
    budget: Budget | None = None

    def apply(self, txn: Transaction) -> Run:
        """The run as it would then be. The caller saves it."""
        run, parent = record.load(txn, _named(self.run_id)), self.parent
        if run and parent is not None and parent != run.parent:
            raise conflict(f'The run "{shorten(run.id)}" exists, and its parent cannot be changed.')
        if run is None:
            run = Run(self.run_id, txn.now, txn.now, parent=parent)
            if parent is not None:
                run.created = max(txn.now, _check_parent(txn, parent).created)
        if self.goal and not run.goal:
            root = record.lineage_of(txn, run.parent)[-1] if run.parent else run
            run.goal, run.goal_is_late = self.goal, History(txn, root.id).has_read_untrusted
        run.constraints = list(dict.fromkeys((*run.constraints, *self.constraints)))
        if sum(map(len, run.constraints)) > _MAX_CONSTRAINT_CHARS:
            message = f"A run's constraints may have {_MAX_CONSTRAINT_CHARS:,} characters in all."
            raise Refused(Error(Code.TOO_LARGE, message, "Give fewer or shorter ones: refusals restate them whole."))
        if self.tools is not None and (globs := tuple(sorted(set(self.tools)))) not in run.scope:
            if len(run.scope) >= _MAX_NARROWINGS:
                raise conflict(f"The run's tools have been narrowed {_MAX_NARROWINGS} times already.")
            run.scope.append(globs)
        if budget := self.budget:
            pairs = zip(msgspec.structs.astuple(budget), msgspec.structs.astuple(run.budget or budget), strict=True)
            run.budget = Budget(*(min((n for n in pair if n is not None), default=None) for pair in pairs))
        return run


class RunStore:
    def __init__(self, store: Store, fingerprints: Fingerprints, wakeups: Wakeups) -> None:
        self._wakeups = wakeups
        self._store = store
        self._fingerprints = fingerprints

    async def open(self, agent: str, opening: Opening, applying: list[Limit]) -> None:
        def body(txn: Transaction) -> None:
            run = opening.apply(txn)
            # Else it could expire between being opened and its next call, and come back with no bounds.
            record.renew(txn, run, applying)
            record.save(txn, run)

        await self._store.transact(agent, body, sync=True)

    async def set_status(self, agent: str, run_id: str, status: Status) -> bool:
        """True if that changed it."""

        def body(txn: Transaction) -> bool:
            run = existing(txn, run_id)
            if status == run.status:
                return False
            if run.status in ENDED or status == "pending":
                raise conflict(f"A run that is {run.status} cannot become {status}.")
            if run.paused and status not in ENDED:
                raise Refused(
                    Error(Code.HALTED, f"The run is paused, after {run.paused}.", "Ask an operator to resume it.")
                )
            if status == "completed" and run.planned:
                plans.require_finished(txn, run)
            run.status = status
            record.save(txn, run)
            return True

        if (changed := await self._store.transact(agent, body, sync=True)) and status in ENDED:
            await self._wakeups.signal(run_signal(agent, run_id))
        return changed

    async def report_usage(self, agent: Agent, run_id: str, applying: list[Limit], amounts: dict[str, float]) -> None:
        own = groups.of_agent(applying, agent, self._fingerprints)

        def body(txn: Transaction) -> None:
            lineage = record.lineage_of(txn, run_id)
            if run_id != IMPLICIT_RUN:
                record.save(txn, lineage[0])
            for meter in (*meters.in_groups(meters.of_limits(applying, lineage), own), *meters.of_usage(lineage)):
                if amount := amounts.get(meter.measure):
                    meter.put(txn, meter.add(meters.to_units(amount), txn.now))

        await self._store.transact(agent.name, body, sync=True)

    async def status(
        self, agent: str, run_id: str, applying: list[Limit], user: str | None = None, identity: Agent | None = None
    ) -> dict[str, Any]:
        """As that user of the agent may see it, or with no `user` as an operator may."""
        own = groups.of_agent(applying, identity, self._fingerprints) if identity else {}

        def body(txn: Transaction) -> StatusReport:
            if run_id != IMPLICIT_RUN:
                existing(txn, run_id)
            return StatusReport(txn, record.lineage_of(txn, run_id), applying, user, own)

        report = await self._store.transact(agent, body)
        return await self.with_undone(agent, run_id, report.to_json(shared=self._store.shared))

    async def with_undone(self, agent: str, run_id: str, page: dict[str, Any]) -> dict[str, Any]:
        """Marks the steps that were rolled back, or an agent that resumes would build on them."""
        steps = {step["call_id"]: step for step in page["recent_steps"]}
        for call_id in await self._store.transact(agent, lambda txn: journal.undone(txn, run_id, list(steps))):
            steps[call_id]["undone"] = True
        return page

    async def recent_steps(self, agent: str, run_id: str) -> list[journal.RecentStep]:
        def body(txn: Transaction) -> dict[str, bytes]:
            txn.logs[f"recent:{run_id}"] = b""
            return txn.logs

        return journal.read_steps((await self._store.transact(agent, body))[f"recent:{run_id}"])

    async def scope(self, agent: str, run_id: str) -> inheritance.Scope:
        if run_id == IMPLICIT_RUN:
            return []
        return inheritance.scope_of(await self._store.transact(agent, lambda txn: record.lineage_of(txn, run_id)))

    async def remember(self, agent: str, run_id: str, change: Callable[[Memory], None], user: str) -> Memory:
        def body(txn: Transaction) -> Memory:
            memory = read_memory(txn, _named(run_id))
            change(own := memory.of(user))
            if len(encoded := msgspec.json.encode(memory)) > MAX_MEMORY_BYTES:
                message = (
                    f"Nothing was stored: a run's facts and checkpoint may take {MAX_MEMORY_BYTES >> 10} KiB in all."
                )
                raise Refused(Error(Code.TOO_LARGE, message, "Store less, or forget a fact by setting it to null."))
            txn.put(f"memory:{run_id}", encoded, KEEP_SECONDS)
            return own

        return await self._store.transact(agent, body, sync=True)

    async def pause(self, agent: str, run_id: str, reason: str) -> bool:
        def body(txn: Transaction) -> bool:
            run = record.lineage_of(txn, run_id)[0]
            if run.stopped:
                return False
            run.paused, run.status = reason, "needs_input"
            record.save(txn, run)
            return True

        if changed := await self._store.transact(agent, body, sync=True):
            await self._wakeups.signal(run_signal(agent, run_id))
        return changed

    async def resume(self, agent: str, run_id: str, *, renew: bool) -> None:
        """With `renew`, its limits by run and its budget start afresh."""

        def body(txn: Transaction) -> None:
            run = existing(txn, run_id)
            if not run.paused and (above := inheritance.stopped_above(record.lineage_of(txn, run_id))):
                state = above.status if above.status in ENDED else "paused"
                raise conflict(f'The run is not paused itself: its parent run "{shorten(above.id)}" is {state}.')
            if run.status in ENDED or not (run.paused or renew):
                raise conflict(f"The run is {run.status}, not paused.")
            run.paused, run.status, run.resumed_after = None, "running", new_id(txn.now)
            if renew:
                run.allowance, run.started = run.allowance + 1, txn.now
            record.save(txn, run)

        await self._store.transact(agent, body, sync=True)

    async def clear(self, agent: str, run_id: str) -> None:
        """Lets the run and its children repeat the writes whose outcome is unknown."""

        def body(txn: Transaction) -> None:
            duplicates.note_clearing(txn, existing(txn, run_id).id)

        await self._store.transact(agent, body, sync=True)


def _named(run_id: str) -> str:
    if run_id == IMPLICIT_RUN:
        advice = "The program that runs you must send a run id, such as X-Run-Id. Continue without this."
        raise Refused(Error(Code.MALFORMED_REQUEST, "This needs a run with an id of its own.", advice))
    return run_id


def existing(txn: Transaction, run_id: str) -> Run:
    if run := record.load(txn, _named(run_id)):
        return run
    raise not_found(f'There is no run "{shorten(run_id)}" of this agent.')


def _check_parent(txn: Transaction, parent_id: str) -> Run:
    """A misspelt parent would leave the child with no budget over it, so it must exist."""
    parent = existing(txn, parent_id)
    if parent.status in ENDED:
        raise conflict(f"The parent run is {parent.status}.")
    if len(record.lineage_of(txn, parent_id)) >= MAX_DEPTH:
        raise conflict(f"Runs may be nested {MAX_DEPTH} deep.")
    return parent
