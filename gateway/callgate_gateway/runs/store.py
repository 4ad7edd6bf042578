"""Opening, changing and reading runs, on behalf of harnesses, built-in tools and operators."""

from collections.abc import Callable
from typing import Any

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, new_id
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Code, Error, Refused, conflict, not_found, shorten
from callgate_gateway.guards import limits, pending_writes
from callgate_gateway.policy.files import Limit
from callgate_gateway.runs import access, record
from callgate_gateway.runs.record import ENDED, MAX_DEPTH, Budget, Run, Status
from callgate_gateway.runs.report import Memory, StatusReport, read_memory
from callgate_gateway.store.protocol import Store, T, Transaction

MAX_MEMORY_BYTES = 64 * 1024
_MAX_NARROWINGS = 16


class RunStore:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def open(
        self,
        agent: str,
        run_id: str,
        goal: str | None,
        tools: list[str] | None,
        parent: str | None,
        budget: Budget | None,
        applying: list[Limit],
    ) -> None:
        """Opening a run again can only narrow it."""

        def plan(txn: Transaction, now: float) -> None:
            run = record.load(txn, _named(run_id))
            if run and parent is not None and parent != run.parent:
                raise conflict(f'The run "{shorten(run_id)}" exists, and its parent cannot be changed.')
            if run is None:
                run = Run(run_id, now, now, parent=parent)
                if parent is not None:
                    run.created = max(now, _check_parent(txn, parent, now).created)
            run.goal = run.goal or goal
            if tools is not None and (globs := tuple(sorted(set(tools)))) not in run.scope:
                if len(run.scope) >= _MAX_NARROWINGS:
                    raise conflict(f"The run's tools have been narrowed {_MAX_NARROWINGS} times already.")
                run.scope.append(globs)
            if budget:
                pairs = zip(msgspec.structs.astuple(budget), msgspec.structs.astuple(run.budget or budget), strict=True)
                run.budget = Budget(*(min((n for n in pair if n is not None), default=None) for pair in pairs))
            # Else it could expire between being opened and its next call, and come back with no bounds.
            record.renew(txn, run, now)
            for meter in (*limits.meters(applying, [run]), *limits.budget_meters([run]), *limits.usage_meters([run])):
                if meter.account and not meter.window:
                    txn.spends[meter.key] = meter.add(0, now)
            record.save(txn, run, now)

        await self._change(agent, plan)

    async def set_status(self, agent: str, run_id: str, status: Status) -> bool:
        """True if that changed it."""

        def plan(txn: Transaction, now: float) -> bool:
            run = _existing(txn, run_id)
            if status == run.status:
                return False
            if run.status in ENDED or status == "pending":
                raise conflict(f"A run that is {run.status} cannot become {status}.")
            if run.paused and status not in ENDED:
                raise Refused(
                    Error(Code.HALTED, f"The run is paused, after {run.paused}.", "Ask an operator to resume it.")
                )
            run.status = status
            record.save(txn, run, now)
            return True

        return await self._change(agent, plan)

    async def report_usage(self, agent: str, run_id: str, applying: list[Limit], amounts: dict[str, float]) -> None:
        def plan(txn: Transaction, now: float) -> None:
            lineage = record.lineage_of(txn, run_id, now)
            if run_id != IMPLICIT_RUN:
                record.save(txn, lineage[0], now)
            for meter in (*limits.meters(applying, lineage), *limits.usage_meters(lineage)):
                if amount := amounts.get(meter.measure):
                    txn.spends[meter.key] = meter.add(limits.to_units(amount), now)

        await self._change(agent, plan)

    async def status(self, agent: str, run_id: str, applying: list[Limit]) -> dict[str, Any]:
        def plan(txn: Transaction, now: float) -> StatusReport:
            if run_id != IMPLICIT_RUN:
                _existing(txn, run_id)
            return StatusReport(txn, record.lineage_of(txn, run_id, now), applying, now)

        return (await self._change(agent, plan, durable=False)).to_json(shared=self._store.shared)

    async def scope(self, agent: str, run_id: str) -> access.Scope:
        if run_id == IMPLICIT_RUN:
            return []
        return access.scope_of(await self._change(agent, lambda txn, now: record.lineage_of(txn, run_id, now)))

    async def remember(self, agent: str, run_id: str, change: Callable[[Memory], None]) -> Memory:
        def plan(txn: Transaction, now: float) -> Memory:
            memory = read_memory(txn, _named(run_id))
            change(memory)
            if len(encoded := msgspec.json.encode(memory)) > MAX_MEMORY_BYTES:
                message = (
                    f"Nothing was stored: a run's facts and checkpoint may take {MAX_MEMORY_BYTES >> 10} KiB in all."
                )
                raise Refused(Error(Code.TOO_LARGE, message, "Store less, or forget a fact by setting it to null."))
            txn.put(f"memory:{run_id}", encoded, record.KEEP_SECONDS)
            return memory

        return await self._change(agent, plan)

    async def pause(self, agent: str, run_id: str, reason: str) -> bool:
        def plan(txn: Transaction, now: float) -> bool:
            run = record.lineage_of(txn, run_id, now)[0]
            if run.stopped:
                return False
            run.paused, run.status = reason, "needs_input"
            record.save(txn, run, now)
            return True

        return await self._change(agent, plan)

    async def resume(self, agent: str, run_id: str, *, renew: bool) -> None:
        """With `renew`, its limits by run and its budget start afresh."""

        def plan(txn: Transaction, now: float) -> None:
            run = _existing(txn, run_id)
            if not run.paused and (above := access.stopped_above(record.lineage_of(txn, run_id, now))):
                state = above.status if above.status in ENDED else "paused"
                raise conflict(f'The run is not paused itself: its parent run "{shorten(above.id)}" is {state}.')
            if run.status in ENDED or not (run.paused or renew):
                raise conflict(f"The run is {run.status}, not paused.")
            run.paused, run.status, run.resumed_after = None, "running", new_id(now)
            if renew:
                run.allowance, run.started = run.allowance + 1, now
            record.save(txn, run, now)

        await self._change(agent, plan)

    async def clear(self, agent: str, run_id: str) -> None:
        """Lets the run and its children repeat the writes whose outcome is unknown."""

        def plan(txn: Transaction, now: float) -> None:
            pending_writes.clear(txn, _existing(txn, run_id).id, now)

        await self._change(agent, plan)

    async def _change(self, agent: str, plan: Callable[[Transaction, float], T], *, durable: bool = True) -> T:
        now = self._clock.now()
        return (await self._store.transact(agent, lambda txn: plan(txn, now), durable=durable))[0]


def _named(run_id: str) -> str:
    if run_id == IMPLICIT_RUN:
        advice = "The program that runs you must send a run id, such as X-Run-Id. Continue without this."
        raise Refused(Error(Code.MALFORMED_REQUEST, "This needs a run with an id of its own.", advice))
    return run_id


def _existing(txn: Transaction, run_id: str) -> Run:
    if run := record.load(txn, _named(run_id)):
        return run
    raise not_found(f'There is no run "{shorten(run_id)}" of this agent.')


def _check_parent(txn: Transaction, parent_id: str, now: float) -> Run:
    """A misspelt parent would leave the child with no budget over it, so it must exist."""
    parent = _existing(txn, parent_id)
    if parent.status in ENDED:
        raise conflict(f"The parent run is {parent.status}.")
    if len(record.lineage_of(txn, parent_id, now)) >= MAX_DEPTH:
        raise conflict(f"Runs may be nested {MAX_DEPTH} deep.")
    return parent
