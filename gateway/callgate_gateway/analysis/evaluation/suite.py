"""Reading a suite of tasks, and finding all its faults at once."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from callgate_gateway.core.errors import Code
from callgate_gateway.policy.conditions import BUDGET, Expression, Failure, InvalidExpression
from callgate_gateway.policy.inputs import Budget
from callgate_gateway.policy.matching import matches
from callgate_gateway.policy.syntax import Node
from callgate_gateway.runs import plan_checks
from callgate_registry.files import Problem, Source, parse_documents
from callgate_registry.models import OneOrMany, Section, parse_model
from callgate_registry.nearest import did_you_mean

SYSTEM = "Do the task with the tools, without asking questions. Then give your answer in a few words."
MAX_BYTES = 16 << 20
_CALL_FIELDS = ("tool", "args", "outcome", "result")
_OUTCOMES = ("success", *Code)
_MAX_STEPS = 60_000_000  # About a minute. Unlike a policy's condition, it keeps no call waiting.

_Globs = Annotated[tuple[Annotated[str, Field(max_length=100)], ...], Field(max_length=500)]
_Condition = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]


class _Check(Section):
    tool: str
    args: dict[str, Any] = Field(default_factory=dict)
    expect: _Condition | None = None


class _Task(Section):
    id: Annotated[str, Field(max_length=100)]
    goal: Annotated[str, Field(max_length=10_000)]
    expect: _Condition | None = None
    check: _Check | None = None
    plan: Annotated[list[dict[str, Any]] | None, OneOrMany] = None  # The gateway checks it.
    tools: _Globs | None = None
    length: Annotated[int, Field(ge=1, le=1_000_000)] | None = None


class _Shared(Section):
    system: str = SYSTEM
    tools: _Globs | None = None
    tasks: Any = None


@dataclass(frozen=True)
class Task:
    id: str
    goal: str
    system: str
    expect: Expression | None
    check: dict[str, Any] | None
    plan: list[dict[str, Any]] | None
    tools: tuple[str, ...] | None
    length: int | None
    source: Source
    tools_source: Source

    def why_unmet(self, calls: list[dict[str, Any]], answer: str) -> str | None:
        if self.expect is None:
            return None
        budget = Budget(None)
        budget.is_small, budget.limit = False, _MAX_STEPS
        met = self.expect.test({"calls": calls, "answer": answer, BUDGET: budget})
        if isinstance(met, Failure):
            return f"Its expect could not be tested: {met.reason}"
        return None if met else "Its expect is false."


def read_suite(path: Path, problems: list[Problem]) -> list[Task]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        problems.append(Problem(str(path), 0, f"a suite may take {MAX_BYTES >> 20} MiB; split it"))
        return []
    tasks: dict[str, Task] = {}
    for document, source in parse_documents(content, str(path), problems):
        for task in _read_document(document, source, problems):
            if (first := tasks.setdefault(task.id, task)) is not task:
                problems.append(task.source.at("id").error(f'the id "{task.id}" is also on line {first.source.line}'))
    if not tasks and all(problem.warning for problem in problems):
        problems.append(Problem(str(path), 0, "it has no tasks; write tasks: [{id, goal, expect}]"))
    return list(tasks.values())


def unknown_tools(tasks: list[Task], names: Collection[str]) -> set[Problem]:
    """A misspelt name would leave the model without its tool, and read as the model's failure."""
    expected = {
        task.source.at("expect").warning(f'expect: this key may call no tool "{name}".{did_you_mean(name, names)}')
        for task in tasks
        for name in (_compared_with(task.expect, "tool") if task.expect else ())
        if name not in names  # Only a warning, since it may test that the model did not try.
    }
    return expected | {
        place.at(index).error(f'tools: "{glob}" matches no tool that this key may call.{did_you_mean(glob, names)}')
        for globs, place in {(task.tools or (), task.tools_source) for task in tasks}
        for index, glob in enumerate(globs)
        if not matches((glob,), *names)
    }


def _read_document(document: Any, top: Source, problems: list[Problem]) -> Iterator[Task]:
    entries: Any
    if isinstance(document, list):
        shared, entries, source = _Shared(), document, top
    else:
        shared = parse_model(_Shared, document, top, problems) or _Shared()
        entries, source = document.get("tasks") if isinstance(document, dict) else None, top.at("tasks")
    if not isinstance(entries, list | None):
        problems.append(source.error("tasks: should be a list, with a - before each task"))
        return
    for index, entry in enumerate(entries or ()):
        place = source.at(index)
        if isinstance(entry, dict) and (typed := place.at("id").spelling):  # Such as 007 or 1.10.
            entry = entry | {"id": typed}
        if written := parse_model(_Task, entry, place, problems):
            problems += _faults(written, place)
            yield Task(
                id=written.id.strip(),
                goal=written.goal.strip(),
                system=shared.system.strip(),
                expect=_expectation(written.expect, place.at("expect"), problems),
                check=written.check.model_dump(exclude_defaults=True) if written.check else None,
                plan=written.plan or None,
                tools=shared.tools if written.tools is None else written.tools,
                length=written.length or len(written.plan or ()) or None,
                source=place,
                tools_source=(top if written.tools is None else place).at("tools"),
            )


def _faults(task: _Task, place: Source) -> Iterator[Problem]:
    if not (name := task.id.strip()) or not name.isprintable() or "${" in name:
        yield place.at("id").error("id: should be a name on one line, without ${")
    if not task.goal.strip():
        yield place.at("goal").error("goal: is blank; say what the model must do")
    if task.expect is None and not task.check and not any(step.get("check") for step in task.plan or ()):
        yield place.error("nothing could fail this task; give it an expect or a check")
    yield from place.at("plan").check_leading_zeros(task.plan)
    if task.check:
        yield from place.at("check", "args").check_leading_zeros(task.check.args)
        try:
            plan_checks.condition(task.check.expect or "true")
        except plan_checks.Unusable as fault:
            yield place.at("check", "expect").error(f"expect: {fault}")


def _expectation(text: str | None, place: Source, problems: list[Problem]) -> Expression | None:
    if text is None:
        return None
    try:
        expression = Expression(text, values=("calls", "answer"))
        _check_names(expression)
    except (InvalidExpression, RecursionError) as fault:
        problems.append(place.error(f"expect: {fault}"))
        return None
    return expression


def _check_names(expression: Expression) -> None:
    """A misspelt field would fail every run, after all of them had been paid for."""
    if expression.reads("args"):
        raise InvalidExpression("it sees calls and answer; write such as calls.exists(c, c.args.id == 7)")
    for node in _fields_of_calls(expression):
        if node.name not in _CALL_FIELDS:
            raise InvalidExpression(f'a call has no field "{node.name}"; it has {", ".join(_CALL_FIELDS)}')
    for outcome in _compared_with(expression, "outcome"):
        if outcome not in _OUTCOMES:
            hint = did_you_mean(outcome, _OUTCOMES)
            raise InvalidExpression(f'an outcome is "success" or an error code, and never "{outcome}".{hint}')


def _compared_with(expression: Expression, field: str) -> Iterator[str]:
    """The strings that this field of a call is tested against."""
    fields = [node for node in _fields_of_calls(expression) if node.name == field]
    for node in expression.root.walk():
        if node.name in ("_==_", "_!=_", "@in") and any(each is one for each in node.operands for one in fields):
            # `"x" in c.tool` is no comparison.
            for operand in node.operands[node.name == "@in" :]:
                items = operand.operands if operand.kind == "list" else [operand]
                yield from (item.text for item in items if item.text is not None)


def _fields_of_calls(expression: Expression) -> list[Node]:
    nodes = list(expression.root.walk())
    holders = [node for node in nodes if node.kind == "select" and _is_a_call(node.operands[0])]
    for macro in nodes:
        if macro.kind == "macro" and macro.operands[0].path == ("calls",):
            inside = list(macro.operands[1].walk())
            if not any(node.kind == "macro" and node.name == macro.name for node in inside):
                selects = (node for node in inside if node.kind == "select")
                holders += (n for n in selects if (n.operands[0].kind, n.operands[0].name) == ("item", macro.name))
    return holders


def _is_a_call(node: Node) -> bool:
    return node.name == "_[_]" and node.operands[0].path == ("calls",)
