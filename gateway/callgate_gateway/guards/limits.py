"""Limits on calls, time and sums. The store checks and spends in one step, so racing calls cannot overspend.

Amounts are counted in millionths, so that 0.1 and 0.2 make 0.3. A window is sixty buckets, each of which counts until
a whole window after its last addition: a limit can be a sixtieth too strict, and is never too lax.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from math import ceil, isfinite
from typing import NamedTuple

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.policy.conditions import Failure
from callgate_gateway.policy.decision import Facts
from callgate_gateway.policy.files import MAX_AMOUNT, MEASURES, RUN_BUDGET, Limit
from callgate_gateway.runs.record import IMPLICIT_SECONDS, KEEP_SECONDS, Budget, Run
from callgate_gateway.store.protocol import Bucket, Spend
from callgate_registry.models import format_duration

UNIT = 1_000_000
WARN_SHARE = 0.8
_BUCKETS = 60
_NEVER = 1e11
_STOP = "Do not retry. Finish with what you have, and tell the user what is left undone."


@dataclass(slots=True)
class Meter:
    """One measure of one limit, for one agent or run."""

    limit: Limit
    measure: str
    account: str | None  # A run's; None counts for the agent.
    most: int
    window: float | None
    inherited: bool = False  # The run is an ancestor of the caller's.

    @property
    def key(self) -> str:
        return f"{self.measure}{'/window' if self.window else ''}:{self.limit.id}\t{self.account or ''}"

    def add(self, amount: int, now: float, most: int | None = None) -> Spend:
        if self.window:
            return Spend(self.key, int(now * _BUCKETS / self.window), amount, now + self.window, most)
        return Spend(self.key, 0, amount, now + KEEP_SECONDS if self.account else _NEVER, most)

    def words(self, amount: int) -> str:
        if self.measure == "duration":
            return format_duration(round(amount / UNIT, 1))
        return f"{Decimal(amount).scaleb(-6).normalize():f}"

    def describe(self) -> str:
        what = {"sum": " in all", "duration": " in calls", "cost": " in cost"}.get(self.measure, f" {self.measure}")
        whose = _whose(self.inherited) if self.account else "for you"
        span = f"every {format_duration(self.window)}" if self.window else whose
        return f"the limit {self.limit.id} is {self.words(self.most)}{what} {span}"


class Deadline(NamedTuple):
    """A limit on a run's age."""

    limit: Limit
    started: float | None
    inherited: bool


def _whose(inherited: bool) -> str:
    return "for a parent run and all its children" if inherited else "for this run"


def to_units(amount: float) -> int:
    return amount * UNIT if isinstance(amount, int) else ceil(Decimal(repr(amount)) * UNIT)


def meters(limits: Iterable[Limit], lineage: list[Run]) -> Iterator[Meter]:
    """A limit by run counts a call against the run and each of its ancestors."""
    for limit in limits:
        for measure in MEASURES:
            setting = getattr(limit, measure)
            if setting is None or (measure == "duration" and _limits_age(limit)):
                continue
            most = to_units(setting.max if measure == "sum" else setting)
            if limit.per == "agent":
                yield Meter(limit, measure, None, most, limit.window)
            elif lineage[0].id != IMPLICIT_RUN:
                yield from (
                    Meter(limit, measure, run.account, most, limit.window, run is not lineage[0]) for run in lineage
                )
            elif measure != "duration":
                yield Meter(limit, measure, IMPLICIT_RUN, most, min(limit.window or IMPLICIT_SECONDS, IMPLICIT_SECONDS))


def budget_meters(lineage: list[Run]) -> Iterator[Meter]:
    for run in lineage:
        if run.budget:
            for meter in meters([_as_limit(run.budget)], [run]):
                meter.inherited = run is not lineage[0]
                yield meter


def usage_meters(lineage: list[Run]) -> Iterator[Meter]:
    """Where a budget counts tokens and cost. They are counted there even for a run that has none."""
    return meters([_as_limit(Budget(tokens=0, cost=0))], lineage)


@lru_cache(maxsize=1024)
def _as_limit(budget: Budget) -> Limit:
    return Limit.model_construct(id=RUN_BUDGET, per="run", **msgspec.structs.asdict(budget))


def reserve(meter: Meter, facts: Facts, now: float) -> Spend:
    if meter.measure == "calls":
        return meter.add(UNIT, now, meter.most)
    if meter.measure == "sum":
        return meter.add(to_units(_amount(meter.limit, facts)), now, meter.most)
    # What this call will use is known only afterwards, so it goes ahead while anything is left.
    return meter.add(0, now, meter.most - 1)


def deadlines(limits: Iterable[Limit], lineage: list[Run], *, budgets: bool) -> Iterator[Deadline]:
    if lineage[0].id == IMPLICIT_RUN:
        return
    for limit in limits:
        if limit.duration is not None and _limits_age(limit):
            yield Deadline(limit, lineage[-1].started, len(lineage) > 1)
    for run in lineage if budgets else ():
        if run.budget and run.budget.duration is not None:
            yield Deadline(_as_limit(run.budget), run.started, run is not lineage[0])


def check_deadlines(applying: Iterable[Deadline], now: float) -> Iterator[str]:
    """Yields notes, or raises Refused."""
    for limit, started, inherited in applying:
        age, most = now - (started or now), limit.duration or 0
        allowed = f"the limit {limit.id} is {format_duration(most)} {_whose(inherited)}"
        if age >= most:
            message = f"The run is out of time: {allowed}. {limit.message or ''}".strip()
            raise Refused(Error(Code.BUDGET_EXCEEDED, message, _STOP, rule=limit.id))
        if age >= WARN_SHARE * most:
            yield f"{ceil(most - age)} s are left: {allowed}. Plan to finish."


def total(buckets: list[Bucket]) -> int:
    return sum(bucket.amount for bucket in buckets)


def near_limit_note(meter: Meter, spend: Spend, buckets: list[Bucket]) -> str | None:
    used = total(buckets) + spend.amount
    if used < WARN_SHARE * meter.most:
        return None
    advice = "Slow down." if meter.window else "Plan to finish."
    return f"You have used {meter.words(used)}, and {meter.describe()}. {advice}"


def refusal(
    tool_name: str, reserved: list[tuple[Meter, Spend]], counters: dict[str, list[Bucket]], now: float
) -> Error:
    """For the limit that will hold the call up longest."""
    waits = [(_wait(spend, counters[spend.key], now), meter, spend) for meter, spend in reserved]
    wait, meter, spend = max(waits, key=lambda each: each[0])
    used = total(counters[spend.key])
    asked = f", and this call needs {meter.words(spend.amount)}" if meter.measure == "sum" else ""
    message = f"{tool_name} was not called: {meter.describe()}. You have used {meter.words(used)}{asked}."
    code = Code.RATE_LIMITED if meter.limit.window else Code.BUDGET_EXCEEDED
    error = Error(code, f"{message} {meter.limit.message or ''}".strip(), _STOP, rule=meter.limit.id)
    if meter.window and isfinite(wait):
        error.retryable, error.retry_after = True, ceil(wait)
        error.next_step = f"Wait {ceil(wait)} s, then send the same call again."
    return error


def _wait(spend: Spend, buckets: list[Bucket], now: float) -> float:
    assert spend.most is not None
    excess, wait = total(buckets) + spend.amount - spend.most, 0.0
    for bucket in sorted(buckets, key=lambda bucket: bucket.expires):
        if excess > 0:
            excess, wait = excess - bucket.amount, bucket.expires - now
    return wait if excess <= 0 else float("inf")


def _limits_age(limit: Limit) -> bool:
    return limit.per == "run" and limit.window is None


def _amount(limit: Limit, facts: Facts) -> float:
    assert limit.sum
    amount = limit.sum.of.evaluate(facts)
    if isinstance(amount, int | float) and not isinstance(amount, bool) and 0 <= amount <= MAX_AMOUNT:
        return amount
    cause = f" ({shorten(amount.reason, 160)})" if isinstance(amount, Failure) else ""
    wanted = f"{limit.sum.of.text} must be a number from 0 to {limit.sum.max:.15g}"
    message = f"The call was not made: for the limit {limit.id}, {wanted}{cause}."
    raise Refused(Error(Code.DENIED, message, "Correct the amount and call again.", rule=limit.id))
