"""Limits on calls, time and sums. The store checks and spends in one step, so racing calls cannot overspend."""

from dataclasses import replace
from functools import lru_cache
from math import ceil, isfinite
from operator import attrgetter
from typing import Any, Self

from callgate_gateway.core.call import Call, Purpose
from callgate_gateway.core.errors import Code, Error, Executed, Refused, shorten
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.core.run import Run
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy.conditions import Failure
from callgate_gateway.policy.decision import Facts
from callgate_gateway.policy.files import MAX_AMOUNT, Limit
from callgate_gateway.policy.matching import matches
from callgate_gateway.runs import groups, meters
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.runs.meters import UNIT, Deadline, Meter
from callgate_gateway.store.protocol import Bucket, Spend, Transaction
from callgate_registry.builtin import ABOUT_THE_RUN
from callgate_registry.models import format_duration
from callgate_registry.offering import Offering
from callgate_registry.tool import Tool

_WARN_SHARE = 0.8
_STOP = "Do not retry. Finish with what you have, and tell the user what is left undone."

_Reserved = list[tuple[Meter, Spend]]
_bounds_of = attrgetter("id", "started", "budget", "allowance")


class Limits(Guard):
    tool: Tool
    limits: list[Limit]
    budgets: bool  # Whether a run's own budget binds it too.
    fingerprints: Fingerprints | None = None  # Needed for `by`.
    in_rollback: "Limits | None" = None  # A run that has used everything up can still be rolled back.

    @classmethod
    def build(cls, context: Context) -> Self:
        limits = context.policy.limits
        fingerprints = context.services.fingerprints if any(each.by for each in limits) else None
        guard = cls.of(context.tool, limits, fingerprints)
        if context.purpose:
            guard.in_rollback = guard.for_rollback()
        return guard

    def for_rollback(self) -> Self:
        return type(self)(self.tool, [each for each in self.limits if each.per != "run"], False, self.fingerprints)

    @classmethod
    def of(cls, tool: Tool, limits: list[Limit], fingerprints: Fingerprints | None) -> Self:
        if isinstance(tool, Offering) and tool.is_incidental:  # Typing must not use up a run, but it can be slowed.
            pacing = [each for each in limits if each.window and not each.sum and not _groups_by_arguments(each)]
            return cls(tool, pacing, False, fingerprints)
        if tool.name not in ABOUT_THE_RUN:
            return cls(tool, limits, True, fingerprints)
        # A run that has used everything up must still be able to save its progress.
        binding = [
            each
            for each in limits
            if (each.per == "agent" and not _groups_by_arguments(each)) or set(tool.names) & set(each.tools or ())
        ]
        return cls(tool, binding, False, fingerprints)

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> _Reserved | None:
        guard = self.in_rollback if call.in_rollback else self
        applying, deadlines = _applying(guard, tuple(map(_bounds_of, admission.lineage)))
        for deadline in deadlines:
            admission.notes += _check_deadline(deadline, txn.now)
        reserved = []
        for meter in applying:
            views = [admission.facts]
            if self.tool.originals:
                views = _by_each_name(self.tool, meter.limit, admission.facts)
            if meter.limit.by:
                assert self.fingerprints
                meter = replace(meter, group=groups.of_call(meter.limit, views[-1], self.fingerprints))
            amount, most = UNIT, meter.most
            if meter.measure == "sum":
                amount = meters.to_units(max(_amount(meter.limit, facts) for facts in views))
            elif meter.measure != "calls":
                amount, most = 0, most - 1  # Its use is known only afterwards, so it goes while anything is left.
            spend = (txn.shared if meter.shared else txn.spends)[meter.key] = meter.add(amount, txn.now, most)
            reserved.append((meter, spend))
        return reserved or None

    def confirm(self, call: Call, reserved: _Reserved, txn: Transaction, admission: Admission) -> None:
        if txn.overspent:
            raise Refused(_refusal(self.tool.name, reserved, txn))
        for meter, spend in reserved:
            used = sum(map(meters.amount_of, txn.counters[spend.key]), spend.amount)
            if used >= _WARN_SHARE * meter.most:
                advice = "Slow down." if meter.window else "Plan to finish."
                admission.notes.append(f"{_usage(meter, used)}, and {meter.describe()}. {advice}")

    def settle(self, call: Call, reserved: _Reserved, outcome: Outcome, txn: Transaction) -> None:
        for meter, spend in reserved:
            if meter.measure == "duration":
                if call.purpose not in (Purpose.BEFORE, Purpose.VERIFY):  # Their time is a part of their write's.
                    meter.put(txn, meter.add(meters.to_units(max(0.0, outcome.ended - call.started)), txn.now))
            elif spend.amount and (
                outcome.executed is Executed.NO or (outcome.needs_input and meter.measure != "calls")
            ):
                meter.put(txn, spend.reversed())


@lru_cache(maxsize=2048)
def _applying(guard: Limits, bounds: tuple[Any, ...]) -> tuple[list[Meter], list[Deadline]]:
    """They are the same for call after call of a run."""
    lineage = [Run(id, 0, 0, started, budget=budget, allowance=allowance) for id, started, budget, allowance in bounds]
    applying = [*meters.of_limits(guard.limits, lineage), *(meters.of_budgets(lineage) if guard.budgets else ())]
    return applying, list(meters.deadlines(guard.limits, lineage, budgets=guard.budgets))


def _by_each_name(tool: Tool, limit: Limit, facts: Facts) -> list[Facts]:
    """The original last. A new name gets no count of its own from `tool.name`, and no smaller amount."""
    names = [name for name in tool.names if matches(limit.tools, name)] or [tool.name]
    return [facts | {"tool": facts["tool"] | {"name": name}} for name in names]


def _check_deadline(deadline: Deadline, now: float) -> list[str]:
    """Returns notes, or raises Refused."""
    limit, started, inherited = deadline
    age, most = now - (started or now), limit.duration or 0
    allowed = f"the limit {limit.id} is {format_duration(most)} {meters.whose(inherited)}"
    if age >= most:
        message = f"The run is out of time: {allowed}. {limit.message or ''}".strip()
        raise Refused(Error(Code.BUDGET_EXCEEDED, message, _STOP, rule=limit.id))
    return [f"{ceil(most - age)} s are left: {allowed}. Plan to finish."] if age >= _WARN_SHARE * most else []


def _refusal(tool_name: str, reserved: _Reserved, txn: Transaction) -> Error:
    """For the limit that will hold the call up longest."""
    waits = [(_wait(spend, txn.counters[spend.key], txn.now), meter, spend) for meter, spend in reserved]
    wait, meter, spend = max(waits, key=lambda each: each[0])
    used = meters.total(txn.counters[spend.key])
    asked = f", and this call needs {meter.words(spend.amount)}" if meter.measure == "sum" else ""
    message = f"{tool_name} was not called: {meter.describe()}. {_usage(meter, used)}{asked}."
    code = Code.RATE_LIMITED if meter.limit.window else Code.BUDGET_EXCEEDED
    error = Error(code, f"{message} {meter.limit.message or ''}".strip(), _STOP, rule=meter.limit.id)
    if meter.window and isfinite(wait):
        error.retryable, error.retry_after = True, ceil(wait)
        error.next_step = f"Wait {ceil(wait)} s, then send the same call again."
    return error


def _usage(meter: Meter, used: int) -> str:
    group = " for this one" if meter.limit.by else ""
    if meter.shared:  # Of what other agents did, it learns only this.
        return f"What is left{group} is {meter.words(max(0, meter.most - used))}"
    return f"You have used {meter.words(used)}{group}"


def _wait(spend: Spend, buckets: list[Bucket], now: float) -> float:
    assert spend.most is not None
    excess, wait = meters.total(buckets) + spend.amount - spend.most, 0.0
    for bucket in sorted(buckets, key=lambda bucket: bucket.expires):
        if excess > 0:
            excess, wait = excess - bucket.amount, bucket.expires - now
    return wait if excess <= 0 else float("inf")


def _groups_by_arguments(limit: Limit) -> bool:
    return limit.by is not None and limit.by.reads("args")


def _amount(limit: Limit, facts: dict[str, Any]) -> float:
    assert limit.sum
    amount = limit.sum.of.evaluate(facts)
    if isinstance(amount, int | float) and not isinstance(amount, bool) and 0 <= amount <= MAX_AMOUNT:
        return amount
    cause = f" ({shorten(amount.reason, 160)})" if isinstance(amount, Failure) else ""
    wanted = f"{limit.sum.of.text} must be a number from 0 to {limit.sum.max:.15g}"
    message = f"The call was not made: for the limit {limit.id}, {wanted}{cause}."
    raise Refused(Error(Code.DENIED, message, "Correct the amount and call again.", rule=limit.id))
