"""What a run inherits from its parents."""

from callgate_gateway.core.errors import shorten
from callgate_gateway.core.run import Run
from callgate_gateway.policy.matching import matches
from callgate_registry.builtin import ABOUT_THE_RUN
from callgate_registry.offering import governed_as
from callgate_registry.tool import Tool

Scope = list[tuple[str, ...]]


def scope_of(lineage: list[Run]) -> Scope:
    return [globs for run in lineage for globs in run.scope]


def goal_of(lineage: list[Run]) -> str | None:
    return next((run.goal for run in lineage if run.goal), None)


def constraints_of(lineage: list[Run]) -> list[str]:
    return list(dict.fromkeys(each for run in lineage for each in run.constraints))


def reminder(lineage: list[Run]) -> str:
    """For a model that may have lost the thread. Each sentence comes with its leading space."""
    goal, constraints = goal_of(lineage), constraints_of(lineage)
    listed = " ".join(f"({number}) {text}" for number, text in enumerate(constraints, 1))
    return (f" Your goal: {shorten(goal, 500)}" if goal else "") + (f" Your constraints: {listed}" if listed else "")


def stopped_above(lineage: list[Run]) -> Run | None:
    return next((run for run in lineage[1:] if run.stopped), None)


def in_scope(scope: Scope, tool: Tool) -> bool:
    return not scope or tool.name in ABOUT_THE_RUN or all(matches(globs, governed_as(tool)) for globs in scope)
