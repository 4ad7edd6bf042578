"""What a run's own state lets a call do."""

from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.policy.matching import matches
from callgate_gateway.runs.record import ENDED, Run
from callgate_registry.builtin import ABOUT_THE_RUN
from callgate_registry.tool import Tool

Scope = list[tuple[str, ...]]


def scope_of(lineage: list[Run]) -> Scope:
    return [globs for run in lineage for globs in run.scope]


def goal_of(lineage: list[Run]) -> str | None:
    return next((run.goal for run in lineage if run.goal), None)


def stopped_above(lineage: list[Run]) -> Run | None:
    return next((run for run in lineage[1:] if run.stopped), None)


def in_scope(scope: Scope, tool: Tool) -> bool:
    return not scope or tool.name in ABOUT_THE_RUN or all(matches(globs, tool.name) for globs in scope)


def check(lineage: list[Run], tool: Tool) -> None:
    for run in lineage:
        which = "this run" if run is lineage[0] else f'its parent run "{shorten(run.id)}"'
        # A stopped run can still say where it got to.
        if run.status in ENDED and tool.name != "gate_status":
            message = f"{tool.name} was not called: {which} is {run.status}."
            raise Refused(Error(Code.HALTED, message, "Stop. More work needs a new run."))
        if run.paused and tool.name not in ABOUT_THE_RUN:
            message = f"{tool.name} was not called: {which} is paused for a person, after {run.paused}."
            raise Refused(
                Error(Code.HALTED, message, "Stop and tell the user. Only an operator can resume it.", retryable=True)
            )
    if not in_scope(scope_of(lineage), tool):
        message = f"{tool.name} was not called: it is not among the tools of this run."
        raise Refused(Error(Code.DENIED, message, "Use only the tools that this run was given."))
