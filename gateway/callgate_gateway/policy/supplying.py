"""The expressions of a tool's `set`."""

import math
from functools import lru_cache
from typing import Any

from callgate_gateway.core.errors import Code, Error, shorten
from callgate_gateway.policy.conditions import Expression, Failure, InvalidExpression
from callgate_gateway.policy.decision import Facts
from callgate_gateway.policy.inputs import Reads
from callgate_registry.tool import Tool

# Nothing that the model wrote, and nothing that would make the same call differ from one try to the next.
_READABLE = {"agent": {"name", "roles", "claims"}, "tool": {"name", "effect", "upstream", "labels"}, "run": {"id"}}


@lru_cache(maxsize=4096)
def compiled(text: str) -> Expression:
    """Raises InvalidExpression."""
    try:
        expression = Expression(text, boolean=False)
    except InvalidExpression as error:
        if "(" in text or '"' in text or "'" in text or text.startswith(tuple(f"{name}." for name in _READABLE)):
            raise
        raise InvalidExpression(f"""{error} (a constant text needs quotes of its own, as in '"EUR"')""") from None
    for variable, reads in Reads.of(expression.root).fields.items():
        stray = [f"{variable}.{name}" for name in sorted(reads.fields.keys() - _READABLE.get(variable, set()))]
        if stray or variable not in _READABLE:
            what = stray[0] if stray else variable
            raise InvalidExpression(f"it cannot read {what}, only agent.name, .roles and .claims, tool and run.id")
    return expression


def expressions(tool: Tool) -> dict[str, Expression]:
    return {name: compiled(text) for name, text in tool.supplied.items()}


def cause(expression: Expression, facts: Facts, failure: Failure) -> str:
    agent = Reads.of(expression.root).fields.get("agent")
    claims = agent.fields.get("claims") if agent else None
    missing = sorted(claims.fields.keys() - facts["agent"]["claims"].keys()) if claims else []
    return f"your token has no claim {', '.join(missing)}" if missing else failure.reason


def is_refused_constant(tool: Tool, name: str, expression: Expression) -> bool:
    if Reads.of(expression.root).fields:
        return False
    value = expression.evaluate({})
    if value is None or isinstance(value, Failure):
        return True
    violations = tool.schema.check({name: value}, repair=tool.settings.repair).violations
    return any(tool.supplied_at(each.path) == name for each in violations)


def not_supplied(tool: Tool, name: str, why: str) -> Error:
    message = f"{tool.name} was not called: the gateway could not supply {name} for you ({shorten(why, 200)})."
    return Error(Code.DENIED, message, "You cannot fix this. Tell the user, or continue without it.")


def is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(is_json, value))
    return math.isfinite(value) if isinstance(value, float) else value is None or isinstance(value, str | int)
