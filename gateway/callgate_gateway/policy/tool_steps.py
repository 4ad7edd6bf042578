"""The expressions of a tool's `before`, `verify` and `undo`."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Self

import msgspec
from msgspec import UNSET, Struct

from callgate_gateway.core.call import Call
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.secrets import REDACTED
from callgate_gateway.policy.conditions import BUDGET, Expression, Failure
from callgate_gateway.policy.inputs import Budget
from callgate_gateway.policy.steps import MAX_STEPS
from callgate_gateway.policy.supplying import is_json
from callgate_registry.definition import Step, Verify
from callgate_registry.tool import Tool

VALUES = ("before", "written")


class Known(Struct, frozen=True):
    """What is known of a write. Nothing in it is masked."""

    args: dict[str, Any]
    before: Any = UNSET
    written: Any = UNSET

    @classmethod
    def of(cls, tool: Tool, call: Call, outcome: Outcome) -> Self:
        return cls(tool.schema.with_defaults(call.arguments), outcome.before, outcome.written)


class StepFailure(Exception):
    """An expression could not be evaluated. The text is for operators, since it may quote a value."""

    def __init__(self, expression: Expression, failure: Failure) -> None:
        super().__init__(f"{expression.text}: {failure.reason}")
        self.expression, self.over_budget = expression, failure.over_budget


@lru_cache(maxsize=4096)
def compiled(text: str, *, is_expect: bool = False) -> Expression:
    """Raises InvalidExpression."""
    return Expression(text, boolean=is_expect, values=(*VALUES, "result") if is_expect else VALUES)


def expressions(step: Step) -> Iterator[Expression]:
    yield from map(compiled, step.args.values())
    if isinstance(step, Verify):
        yield compiled(step.expect, is_expect=True)


def reads(step: Step | None, variable: str) -> bool:
    return step is not None and any(expression.reads(variable) for expression in expressions(step))


def arguments_of(step: Step, known: Known) -> dict[str, Any]:
    values = {name: argument(text, known) for name, text in step.args.items()}
    return {name: value for name, value in values.items() if value is not UNSET}


def argument(text: str, known: Known) -> Any:
    """UNSET if it only passes on an argument that the write was not given."""
    expression = compiled(text)
    path, value = expression.root.path, _facts(known)
    for name in path:  # A value that is only passed on stays exact. CEL would round a long integer.
        value = value.get(name, UNSET) if isinstance(value, dict) else UNSET
    if value is UNSET and path[0] == "args":
        return UNSET
    if not path or value is UNSET:
        value = _evaluate(expression, _facts(known))
        if not is_json(value):
            raise StepFailure(expression, Failure("its value is not JSON"))
    if any(map(expression.reads, VALUES)) and REDACTED.encode() in msgspec.json.encode(value):
        raise StepFailure(expression, Failure("a secret was taken out of its value"))
    return value


def holds(verify: Verify, known: Known, result: Any) -> bool:
    return bool(_evaluate(compiled(verify.expect, is_expect=True), _facts(known) | {"result": result}))


def _facts(known: Known) -> Any:
    return {name: value for name, value in msgspec.structs.asdict(known).items() if value is not UNSET}


def _evaluate(expression: Expression, facts: dict[str, Any]) -> Any:
    value = expression.evaluate(facts | {BUDGET: Budget(facts["args"], limit=3 * MAX_STEPS)})  # As for any result.
    if isinstance(value, Failure):
        raise StepFailure(expression, value)
    return value
