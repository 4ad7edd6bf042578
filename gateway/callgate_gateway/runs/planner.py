"""Putting a plan in force: read the run, review the plan off the event loop, and store it if nothing has moved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.core.offload import in_thread
from callgate_gateway.core.plan import Author, Step
from callgate_gateway.policy.decision import Policy
from callgate_gateway.policy.files import Limit
from callgate_gateway.runs import plans, record
from callgate_gateway.runs.inheritance import scope_of
from callgate_gateway.runs.plan_review import Review, refusal
from callgate_gateway.runs.plans import Plan, Progress, Standing, Summary
from callgate_gateway.runs.report import StatusReport
from callgate_gateway.runs.store import Opening
from callgate_gateway.store.protocol import Store, Transaction
from callgate_registry.builtin import GATE_PLAN
from callgate_registry.plan_schema import MAX_STEPS, well_formed_parts
from callgate_registry.schemas import Violation
from callgate_registry.tool import Tool


@dataclass(frozen=True)
class Planner:
    store: Store
    tools: Mapping[str, Tool]
    policy: Policy
    limits: list[Limit]
    agent: Agent
    user: str
    author: Author

    async def shaped(self, opening: Opening, arguments: dict[str, Any]) -> list[Any]:
        """The plan in these arguments, repaired. If it misses the schema, raises Refused with all its faults."""
        checked = await in_thread(GATE_PLAN.check, arguments)
        if not checked.violations:
            return list(checked.arguments["plan"])
        if isinstance(written := arguments.get("plan"), list) and len(written) <= MAX_STEPS:
            await self.review(opening, await in_thread(well_formed_parts, written), checked.violations)
        raise refusal(checked.violations)

    async def review(
        self, opening: Opening, written: list[Any], shape_faults: list[Violation] | None = None
    ) -> tuple[Plan, Progress]:
        """Stores nothing. `written` has met the plan's schema. Gives the progress that it judged by. Raises Refused."""

        def read(txn: Transaction) -> tuple[Any, ...]:
            run = opening.apply(txn)
            lineage = [run, *(record.lineage_of(txn, run.parent) if run.parent else ())]
            if self.author == "model":  # A harness may have a new plan ready before the run is resumed.
                plans.require_running(lineage)
            own = plans.load(txn, run) if run.planned else None
            if own and own.plan.user not in ("", self.user):
                raise Refused(Error(Code.DENIED, plans.OTHER_USER, "Use a run of your own."))
            above = [plans.load(txn, each) for each in lineage[1:] if each.planned]
            return scope_of(lineage), own, above, StatusReport(txn, lineage, self.limits, self.user, {})

        scope, own, above, report = await self.store.transact(self.agent.name, read)
        who = self.author, self.user, self.agent
        steps = msgspec.convert(written, list[Step], strict=False)
        review = Review(steps, *who, self.tools, self.policy, scope, own, above, report.limits(), shape_faults or [])
        return await in_thread(review.plan), own.progress if own else Progress()

    async def set(self, opening: Opening, written: list[Any]) -> tuple[Standing, Summary]:
        """Opens the run and sets its plan, or does neither."""
        plan, judged_by = await self.review(opening, written)

        def write(txn: Transaction) -> tuple[Standing, Summary]:
            run = opening.apply(txn)
            progress = plans.load(txn, run).progress if run.planned else Progress()
            if (progress.revision, progress.finished) != (judged_by.revision, judged_by.finished):
                raise plans.changed_meanwhile()
            # A step keeps its failures, or sending the same plan again would give it endless attempts.
            progress.failures = {each: count for each, count in progress.failures.items() if each in plan.steps}
            record.renew(txn, run, self.limits)
            summary = plans.start(txn, standing := Standing(run, plan, progress))
            record.save(txn, run)
            return standing, summary

        return await self.store.transact(self.agent.name, write, sync=True)
