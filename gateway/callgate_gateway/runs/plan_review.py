"""Checking a whole plan before any of it runs, and finding all its faults at once. It does no I/O."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from time import thread_time
from typing import Any

import msgspec

from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.core.plan import Author, Check, Step
from callgate_gateway.core.plurals import counted
from callgate_gateway.policy.decision import Policy, applies
from callgate_gateway.policy.files import RUN_BUDGET
from callgate_gateway.runs import plan_checks
from callgate_gateway.runs.inheritance import Scope, in_scope
from callgate_gateway.runs.plans import Plan, Standing, tools_of
from callgate_registry.builtin import ABOUT_THE_RUN
from callgate_registry.definition import Effect
from callgate_registry.nearest import did_you_mean
from callgate_registry.plan_schema import MAX_STEPS
from callgate_registry.schemas import Violation
from callgate_registry.tool import Tool

MAX_PLAN_BYTES = 1024 * 1024
MAX_STEP_BYTES = 16 * 1024
MAX_CPU_SECONDS = 5
_MISSHAPEN_CPU_SECONDS = 0.5  # Such a plan is refused before any limit has counted its call.
_MAX_FAULTS = 100
_AS_IT_IS = "Leave the step out of your plan, and it is kept as it is."


def refusal(violations: list[Violation]) -> Refused:
    count = len(violations)
    shown = violations[:_MAX_FAULTS] + [Violation("", "There are more, not shown.")] * (count > _MAX_FAULTS)
    faults = "1 fault" if count == 1 else f"{count} faults" if count <= _MAX_FAULTS else f"over {_MAX_FAULTS} faults"
    message = f"The plan was not accepted, and nothing has changed: it has {faults}."
    return Refused(Error(Code.INVALID_ARGUMENTS, message, "Correct each, and send the plan again.", violations=shown))


@dataclass
class Review:
    steps: list[Step]
    author: Author
    user: str
    agent: Agent
    tools: Mapping[str, Tool]
    policy: Policy
    scope: Scope
    standing: Standing | None  # The run's plan so far.
    above: list[Standing]  # Those of the runs above it.
    limits: list[dict[str, Any]]  # As the run's status lists them.
    shape_faults: list[Violation]  # With any, `steps` are only the parts that were well formed.
    _compiled: dict[bytes, str | None] = field(default_factory=dict)

    def plan(self) -> Plan:
        """Raises Refused."""
        faults = list(self.shape_faults)
        for fault in self._faults():
            faults.append(fault)
            if len(faults) > _MAX_FAULTS:
                break
        if faults:
            raise refusal(faults)
        return Plan(
            self._merged,
            self.author,
            self._bounds if self.author == "model" else self._harness_steps_apart(),
            self.user if self.author == "model" else "",
            self._steps_with(self._may_be_held),
            self._steps_with(lambda tool: _writes(tool) and tool.undo is None),
        )

    @cached_property
    def _finished(self) -> dict[str, Step]:
        return (
            {each: self.standing.plan.steps[each] for each in self.standing.progress.finished} if self.standing else {}
        )

    @cached_property
    def _given(self) -> dict[str, Step]:
        return self.standing.plan.harness_steps if self.standing else {}

    @cached_property
    def _bounds(self) -> dict[str, Step]:
        return self._given if self.author == "model" else {}

    def _harness_steps_apart(self) -> dict[str, Step]:
        """A model's finished step is kept, but must open no tool if a rollback reopens it."""
        own = {each: step for each, step in self._given.items() if each in self._finished}
        own |= {step.id: step for step in self.steps}
        return {} if _same(own, self._merged) else own

    @cached_property
    def _merged(self) -> dict[str, Step]:
        """With the finished steps, and those of the harness that a model left out."""
        return self._finished | self._bounds | {step.id: step for step in self.steps} | self._finished

    @cached_property
    def _to_do(self) -> list[Step]:
        return [step for step in self._merged.values() if step.id not in self._finished]

    @cached_property
    def _usable(self) -> dict[str, Tool]:
        """No other tool is ever described, suggested, or told from one that does not exist."""
        return {
            name: tool
            for name, tool in self.tools.items()
            if not tool.held_back and self.policy.could_call(self.agent, tool) and in_scope(self.scope, tool)
        }

    @cached_property
    def _permitted_writes(self) -> list[tuple[str, set[str]]]:
        permitted = [("the parent run's plan", tools_of(each.unfinished(each.plan.steps))) for each in self.above]
        if self.standing and self._bounds:
            permitted.append(("the plan that you were given", tools_of(self.standing.unfinished(self._bounds))))
        return permitted

    def _faults(self) -> Iterator[Violation]:
        if len(self._merged) > MAX_STEPS or len(msgspec.json.encode(self._merged)) > MAX_PLAN_BYTES:
            most = f"{MAX_STEPS:,} steps and {MAX_PLAN_BYTES >> 20} MiB, with the steps that are kept"
            yield Violation("/plan", f"A plan may have {most}. Split the task into child runs.")
            return
        yield from self._cycles()
        yield from self._shortfalls()
        deadline, seen = thread_time() + (_MISSHAPEN_CPU_SECONDS if self.shape_faults else MAX_CPU_SECONDS), set()
        for index, step in enumerate(self.steps):
            if step.id in seen:
                yield Violation(f"/plan/{index}/id", f'Two steps have the id "{step.id}". Give each its own.')
            seen.add(step.id)
            yield from (Violation(f"/plan/{index}{path}", text) for path, text in self._faults_of(step))
            if thread_time() > deadline:
                if not self.shape_faults:
                    yield Violation("/plan", "Its schemas and conditions take too long to check. Use simpler ones.")
                return

    def _faults_of(self, step: Step) -> Iterator[tuple[str, str]]:
        if step.id in self._finished:
            if not (_same(step, self._finished[step.id]) or _same(step, self._given.get(step.id))):
                yield "", f'The step "{step.id}" is finished, and cannot change. Leave it out, or use a new id.'
            return
        if len(msgspec.json.encode(step)) > MAX_STEP_BYTES:
            yield "", f"A step may take {MAX_STEP_BYTES >> 10} KiB. Give it less input."
            return
        if bound := self._bounds.get(step.id):
            for key, rule in _loosened(step, bound):
                yield f"/{key}", f'The step "{step.id}" was given to you, so {rule}. {_AS_IT_IS}'
        for index, name in enumerate(step.tools):
            if fault := self._tool_fault(name):
                yield f"/tools/{index}", fault
        for index, needed in enumerate(step.needs):
            if needed not in self._merged:
                yield f"/needs/{index}", f'No step has the id "{needed}".{did_you_mean(needed, self._merged)}'
        if step.output_schema is not None and (fault := self._unusable(plan_checks.output_schema, step.output_schema)):
            yield "/output_schema", fault
        if step.check:
            yield from self._check_faults(step.check)

    def _tool_fault(self, name: str) -> str | None:
        if (tool := self._usable.get(name)) is None:
            advice = did_you_mean(name, self._usable) or " Use an exact name from your list of tools."
            return f'"{shorten(name)}" is not a tool that you can use in this run.{advice}'
        for whose, permitted in self._permitted_writes if _writes(tool) else ():
            if name not in permitted:
                return f"No unfinished step of {whose} has {name}, so you cannot add it. Tell the user."
        return None

    def _check_faults(self, check: Check) -> Iterator[tuple[str, str]]:
        if (tool := self._usable.get(check.tool)) is None:
            yield "/check/tool", str(self._tool_fault(check.tool))
        elif tool.effect is not Effect.READ or tool.route is None:
            why = "is the gateway's own tool" if tool.route is None else "is not a read"
            yield "/check/tool", f"{tool.name} {why}. A check needs a tool that reads back what the step changed."
        else:
            checked = tool.shown.check(check.args, repair=tool.settings.repair, movable=lambda _: False)
            for violation in checked.violations:
                yield f"/check/args{violation.path}", violation.message
        if check.expect is not None and (fault := self._unusable(plan_checks.condition, check.expect)):
            yield "/check/expect", fault

    def _unusable(self, compile_it: Callable[[Any], object], written: Any) -> str | None:
        """Long plans repeat themselves, so each is compiled once."""
        if (key := msgspec.json.encode(written)) not in self._compiled:
            self._compiled[key] = None
            try:
                compile_it(written)
            except plan_checks.Unusable as fault:
                self._compiled[key] = str(fault)
        return self._compiled[key]

    def _cycles(self) -> Iterator[Violation]:
        """A depth-first walk, without recursion: a plan may be one chain of a thousand steps."""
        places, done = {step.id: index for index, step in enumerate(self.steps)}, set(self._finished)
        for first in self._to_do:
            path = {} if first.id in done else {first.id: iter(first.needs)}
            while path:
                current = next(reversed(path))
                needed = next(path[current], None)
                if needed is None:
                    done.add(path.popitem()[0])
                elif needed in path:
                    cycle = [*list(path)[list(path).index(needed) :], needed]
                    where = next((f"/plan/{places[each]}/needs" for each in cycle[::-1][1:] if each in places), "/plan")
                    told = shorten(" needs ".join(f'"{each}"' for each in cycle), 300)
                    yield Violation(where, f"This is a cycle, so none of it could start: {told}. Remove one need.")
                elif needed in self._merged and needed not in done:
                    path[needed] = iter(self._merged[needed].needs)

    def _shortfalls(self) -> Iterator[Violation]:
        """A step that lists tools takes at least one call, and its check another."""
        needed: Counter[str] = Counter()
        for step in self._to_do:
            for names in ([name for name in step.tools if name not in ABOUT_THE_RUN], _checked_with(step)):
                needed.update(set.intersection(*map(self._limits_on, names)) if names else ())
        for row in self.limits:
            limit, measure, left = row["limit"], row["measure"], row.get("left")
            if "window" in row or left is None or not needed[limit]:
                continue
            named = "the run's budget" if limit == RUN_BUDGET else f"the limit {limit}"
            if measure == "calls" and left < needed[limit]:
                lack = f"It needs at least {counted(needed[limit], 'call')}, with its checks, and {named} leaves {left}"
                yield Violation("/plan", f"{lack}. Plan fewer steps, or tell the user that the budget is too small.")
            elif measure not in ("calls", "sum") and left <= 0:
                yield Violation("/plan", f"No step could run: {named} on {measure} is used up.")

    def _limits_on(self, name: str) -> set[str]:
        limits = self.policy.compile(self.agent, self._usable[name]).limits if name in self._usable else []
        return {RUN_BUDGET, *(limit.id for limit in limits)}

    def _steps_with(self, test: Callable[[Tool], bool]) -> tuple[str, ...]:
        used = {step.id: {*step.tools, *_checked_with(step)} for step in self._merged.values()}
        names = {name for name in set().union(*used.values()) if name in self._usable and test(self._usable[name])}
        return tuple(step_id for step_id, tools in used.items() if tools & names)

    def _may_be_held(self, tool: Tool) -> bool:
        """A condition that depends on the call counts as met."""
        policy = self.policy.compile(self.agent, tool)
        facts = policy.facts | {"run": {"planned": True}}
        return any(rule.decision == "require_approval" and applies(rule, facts)[0] for rule in policy.rules)


def _writes(tool: Tool) -> bool:
    return tool.effect is not Effect.READ and tool.route is not None


def _same(one: Any, other: Any) -> bool:
    """As JSON, where true is not 1."""
    return msgspec.json.encode(one, order="deterministic") == msgspec.json.encode(other, order="deterministic")


def _checked_with(step: Step) -> list[str]:
    return [step.check.tool] if step.check else []


def _loosened(step: Step, bound: Step) -> Iterator[tuple[str, str]]:
    """How a model's step asks less than the harness's step of that id."""
    for key in ("goal", "input", "output_schema", "check"):
        if (given := getattr(bound, key)) not in (None, "") and not _same(given, getattr(step, key)):
            yield key, f"its {key} cannot change"
    if added := [tool for tool in step.tools if tool not in bound.tools]:
        yield "tools", f"{shorten(', '.join(added))} cannot be added to it"
    if dropped := sorted(set(bound.needs) - set(step.needs)):
        yield "needs", f"it still needs {shorten(', '.join(dropped))}"
    if step.attempts > bound.attempts:
        yield "attempts", f"its attempts cannot be over {bound.attempts}"
