"""A plan: the steps of a run, as a harness or a model wrote them."""

from typing import Any, Literal

import msgspec

OUTSIDE_PLAN = "run_plan"  # The rule that a call outside its run's plan is refused by.

Author = Literal["harness", "model"]


class Check(msgspec.Struct, omit_defaults=True, frozen=True):
    """A read that shows whether a step has worked."""

    tool: str
    args: dict[str, Any] = {}
    expect: str | None = None  # CEL. Without it, the read has only to succeed.


class Step(msgspec.Struct, omit_defaults=True, frozen=True):
    id: str
    goal: str = ""
    input: Any = None
    tools: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    attempts: int = 3
    output_schema: dict[str, Any] | None = None
    check: Check | None = None
