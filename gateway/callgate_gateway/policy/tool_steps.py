"""The expressions of a tool's `before`, `verify` and `undo`."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec import UNSET, Struct

from callgate_gateway.policy.conditions import BUDGET, Expression, Failure
from callgate_gateway.policy.inputs import Budget
from callgate_registry.definition import Step, Verify

VALUES = ("before", "written")


class Known(Struct, frozen=True):
    """What is known of a write. Nothing in it is masked."""

    args: dict[str, Any]
    before: Any = UNSET
    written: Any = UNSET


class StepFailure(Exception):
    """An expression could not be evaluated. The text is for operators, since it may quote a value."""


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
    return {name: _evaluate(compiled(text), known) for name, text in step.args.items()}


def holds(verify: Verify, known: Known, result: Any) -> bool:
    return bool(_evaluate(compiled(verify.expect, is_expect=True), known, result=result))


def _evaluate(expression: Expression, known: Known, **more: Any) -> Any:
    given = {"args": known.args, "before": known.before, "written": known.written, **more}
    facts = {name: value for name, value in given.items() if value is not UNSET}
    value = expression.evaluate(facts | {BUDGET: Budget(None)})
    if isinstance(value, Failure):
        raise StepFailure(f"{expression.text}: {value.reason}")
    return value
