"""The counters behind limits and budgets.

Amounts are counted in millionths, so that 0.1 and 0.2 make 0.3. A window is sixty buckets, each of which counts until
a whole window after its last addition: a limit can be a sixtieth too strict, and is never too lax.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache
from math import ceil
from operator import attrgetter
from typing import NamedTuple

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.run import IMPLICIT_SECONDS, KEEP_SECONDS, Budget, Run
from callgate_gateway.policy.files import MEASURES, RUN_BUDGET, Limit
from callgate_gateway.store.protocol import Bucket, Spend, Transaction
from callgate_registry.models import format_duration

UNIT = 1_000_000
_BUCKETS = 60
_NEVER = 1e11

amount_of = attrgetter("amount")


@dataclass(slots=True)
class Meter:
    """One measure of one limit, for one run, one agent or all agents."""

    limit: Limit
    measure: str
    account: str | None  # A run's; None counts for the agent, or for all.
    most: int
    window: float | None
    inherited: bool = False  # The run is an ancestor of the caller's.
    group: str | None = None  # A keyed hash of the value of the limit's `by`.
    key: str = field(init=False)
    shared: bool = field(init=False)

    def __post_init__(self) -> None:
        self.key = f"{self.measure}{'/window' if self.window else ''}:{self.limit.id}\t{self.account or ''}"
        self.key += f"\tby {self.group}" if self.group else ""
        self.shared = self.limit.per == "all"

    def put(self, txn: Transaction, spend: Spend) -> None:
        (txn.shared if self.shared else txn.spends)[self.key] = spend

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
        if self.measure in ("calls", "tokens") and self.most == UNIT:
            what = what.removesuffix("s")
        whom = whose(self.inherited) if self.account else "for you"
        span = f"every {format_duration(self.window)}" if self.window else whom
        if self.shared:
            span = f"{span} for all agents together" if self.window else "for all agents together"
        each = f", for each {self.limit.by.text}" if self.limit.by else ""
        return f"the limit {self.limit.id} is {self.words(self.most)}{what} {span}{each}"


class Deadline(NamedTuple):
    """A limit on a run's age."""

    limit: Limit
    started: float | None
    inherited: bool


def whose(inherited: bool) -> str:
    return "for a parent run and all its children" if inherited else "for this run"


def to_units(amount: float) -> int:
    return amount * UNIT if isinstance(amount, int) else ceil(Decimal(repr(amount)) * UNIT)


def of_limits(limits: Iterable[Limit], lineage: list[Run]) -> Iterator[Meter]:
    """A limit by run counts a call against the run and each of its ancestors."""
    for limit in limits:
        for measure in MEASURES:
            setting = getattr(limit, measure)
            if setting is None or (measure == "duration" and limit.limits_age):
                continue
            most = to_units(setting.max if measure == "sum" else setting)
            if limit.per != "run":
                yield Meter(limit, measure, None, most, limit.window)
            elif lineage[0].id != IMPLICIT_RUN:
                yield from (
                    Meter(limit, measure, run.account, most, limit.window, run is not lineage[0]) for run in lineage
                )
            elif measure != "duration":
                yield Meter(limit, measure, IMPLICIT_RUN, most, min(limit.window or IMPLICIT_SECONDS, IMPLICIT_SECONDS))


def in_groups(found: Iterable[Meter], groups: Mapping[str, str]) -> list[Meter]:
    return [replace(meter, group=groups.get(meter.limit.id)) for meter in found]


def of_budgets(lineage: list[Run]) -> Iterator[Meter]:
    for run in lineage:
        if run.budget:
            for meter in of_limits([_as_limit(run.budget)], [run]):
                meter.inherited = run is not lineage[0]
                yield meter


def of_usage(lineage: list[Run]) -> Iterator[Meter]:
    """Where a budget counts tokens and cost. They are counted there even for a run that has none."""
    return of_limits([_as_limit(Budget(tokens=0, cost=0))], lineage)


@lru_cache(maxsize=1024)
def _as_limit(budget: Budget) -> Limit:
    return Limit.model_construct(id=RUN_BUDGET, per="run", **msgspec.structs.asdict(budget))


def deadlines(limits: Iterable[Limit], lineage: list[Run], *, budgets: bool) -> Iterator[Deadline]:
    if lineage[0].id == IMPLICIT_RUN:
        return
    for limit in limits:
        if limit.duration is not None and limit.limits_age:
            yield Deadline(limit, lineage[-1].started, len(lineage) > 1)
    for run in lineage if budgets else ():
        if run.budget and run.budget.duration is not None:
            yield Deadline(_as_limit(run.budget), run.started, run is not lineage[0])


def total(buckets: list[Bucket]) -> int:
    return sum(map(amount_of, buckets))
