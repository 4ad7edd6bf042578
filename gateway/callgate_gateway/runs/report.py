"""A run's status, as `gate_status` and GET /v1/runs/{id} give it."""

from operator import itemgetter
from typing import Any

import msgspec

from callgate_gateway.core.call import is_ours
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.run import ENDED, Run
from callgate_gateway.policy.files import Limit
from callgate_gateway.runs import answers, approval_states, inheritance, journal, meters, plans, step_pages
from callgate_gateway.store.protocol import Spend, Transaction


class Memory(msgspec.Struct, omit_defaults=True):
    facts: dict[str, Any] = {}
    checkpoint: dict[str, Any] | None = None
    users: "dict[str, Memory]" = {}  # Where several share the agent's name.

    def of(self, user: str) -> "Memory":
        return self.users.setdefault(user, Memory()) if user else self

    def merged(self) -> "Memory":
        parts = [self, *self.users.values()]
        checkpoints = [part.checkpoint for part in parts if part.checkpoint]
        facts = {key: value for part in parts for key, value in part.facts.items()}
        return Memory(facts, max(checkpoints, key=itemgetter("time"), default=None))


def read_memory(txn: Transaction, run_id: str) -> Memory:
    return msgspec.json.decode(txn.get(f"memory:{run_id}") or b"{}", type=Memory)


class StatusReport:
    """Made inside a transaction, and read once that has been committed."""

    def __init__(
        self, txn: Transaction, lineage: list[Run], applying: list[Limit], user: str | None, groups: dict[str, str]
    ) -> None:
        self._txn = txn
        self._lineage = lineage
        self._now = txn.now
        self._user = user
        self._groups = groups
        memory = read_memory(txn, lineage[0].id)
        self._memory = memory.merged() if user is None else memory.of(user)
        self._writes = journal.pending_writes(txn, lineage[0].id)
        self._background = answers.open_calls(txn, lineage[0].id)
        self._approvals = approval_states.of_run(txn, lineage[0].id, user)
        plan = plans.summary_of(txn, plans.nearest(lineage))
        self._plan = None if plan is None or plan.is_hidden_from(user) else plan
        self._deadlines = list(meters.deadlines(applying, lineage, budgets=True))
        self._meters = [*meters.in_groups(meters.of_limits(applying, lineage), groups), *meters.of_budgets(lineage)]
        self._usage = list(meters.of_usage(lineage[:1]))
        for meter in (*self._meters, *self._usage):
            meter.put(txn, Spend(meter.key, 0, 0, 0))  # Only reads it.
        txn.logs[f"recent:{lineage[0].id}"] = b""

    def to_json(self, *, shared: bool) -> dict[str, Any]:
        run, now = self._lineage[0], self._now
        above = inheritance.stopped_above(self._lineage)
        steps = journal.read_steps(self._txn.logs[f"recent:{run.id}"])
        return {
            "id": run.id,
            "status": run.status,
            "paused": next((each.paused for each in self._lineage if each.paused), None),
            "goal": inheritance.goal_of(self._lineage),
            "constraints": inheritance.constraints_of(self._lineage),
            "plan": self._plan.to_json(ended=run.status in ENDED) if self._plan else None,
            "parent": run.parent,
            "stopped_by": {"id": above.id, "status": above.status} if above else None,
            "tools": inheritance.scope_of(self._lineage) or None,
            "facts": self._memory.facts,
            "checkpoint": self._memory.checkpoint,
            **step_pages.latest(steps, self._user),
            "open_calls": self._open_calls(shared=shared),
            "approvals": [state.to_json() for state in self._approvals],
            "unknown_outcomes": [
                write.to_json(self._user, running=journal.still_running(write, now, shared=shared))
                for write in self._writes
            ],
            "usage": {meter.measure: _number(self._used(meter)) for meter in self._usage},
            "budget_left": self._left(),
            "limits": self.limits(),
        }

    def _open_calls(self, *, shared: bool) -> list[dict[str, Any]]:
        """Those whose answers this reader could wait for."""
        running = {each.call_id: each for each in self._writes if journal.still_running(each, self._now, shared=shared)}
        for each in self._background:
            running.pop(each.call_id, None)
            if self._now < each.running_until if shared else is_ours(each.call_id):
                running[each.call_id] = each
        return [
            {"call_id": call_id, "tool": each.tool, "time": timestamp(each.time)}
            for call_id, each in sorted(running.items())
            if self._user in (None, each.user)
        ]

    def limits(self) -> list[dict[str, Any]]:
        rows = [(meter.limit, meter.measure, meter.most, self._used(meter)) for meter in self._meters]
        for limit, started, _ in self._deadlines:
            age = round(self._now - (started or self._now))
            rows.append((limit, "duration", meters.to_units(limit.duration or 0), meters.to_units(age)))
        return [
            {"limit": limit.id, "measure": measure, "max": _number(most)}
            # What is left of a limit by something in a call depends on the call.
            | ({"left": _number(max(0, most - used))} if not limit.by or limit.id in self._groups else {})
            | ({"by": limit.by.text} if limit.by else {})
            | ({"per": "all"} if limit.per == "all" else {})
            | {key: value for key in ("tools", "effects", "upstreams", "window") if (value := getattr(limit, key))}
            for limit, measure, most, used in rows
        ]

    def _left(self) -> dict[str, float]:
        """The tightest of the limits that cover every call and never refill."""
        left: dict[str, float] = {}
        for row in self.limits():
            is_general = not row.keys() & {"tools", "effects", "upstreams", "window"}
            if is_general and "left" in row and row["measure"] != "sum":
                left[row["measure"]] = min(row["left"], left.get(row["measure"], row["left"]))
        return left

    def _used(self, meter: meters.Meter) -> int:
        return meters.total(self._txn.counters[meter.key])


def _number(units: int) -> float:
    return units // meters.UNIT if units % meters.UNIT == 0 else units / meters.UNIT
