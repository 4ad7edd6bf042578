"""Telling a model why its call was not made."""

from typing import Any

from callgate_gateway.core.errors import Code, Error, shorten
from callgate_gateway.policy.decision import Decision
from callgate_registry.schemas import MAX_VIOLATIONS, Violation, pointer_steps
from callgate_registry.tool import Tool

_ONLY_A_SHAPE = " The example is only a shape: values in it that you did not give are made up, so do not send them."


def unknown_tool(name: str) -> Error:
    return Error(
        Code.UNKNOWN_TOOL, f'There is no tool named "{shorten(name)}".', "Choose a tool from your list of tools."
    )


def not_listed_yet(name: str) -> Error:
    message = f'There is no tool named "{shorten(name)}" now, but a server that may have it cannot be reached.'
    return Error(Code.UNKNOWN_TOOL, message, "Choose a tool from your list, or try again later.", retryable=True)


def no_such(what: str, name: str, *, unreached: bool = False) -> Error:
    """Of a resource, template or prompt that policy would have granted."""
    doubt = " now, but a server that may have it cannot be reached" if unreached else ""
    message = f'There is no {what} "{shorten(name, 200)}"{doubt}.'
    return Error(Code.NOT_FOUND, message, f"Choose from your list of {what}s.", retryable=unreached)


def not_granted(what: str, name: str, decision: Decision) -> Error:
    """The same whether or not it exists."""
    rule = decision.rule
    message = f'You are not permitted to use the {what} "{shorten(name, 200)}". {rule.message or "" if rule else ""}'
    advice = "Do not ask for it again. If the task needs it, say so to the user."
    return Error(Code.DENIED, message.strip(), advice, rule=decision.rule_id)


def held_back(tool: Tool) -> Error:
    message = f"{tool.name} was not called: its server changed its definition, and an operator must review that first."
    return Error(Code.DENIED, message, "Continue without it, or tell the user.", retryable=True)


def denied(tool: Tool, decision: Decision, *, always_denied: bool) -> Error:
    """`always_denied` means that no arguments would be allowed."""
    rule = decision.rule
    reason = "You are not permitted to use it." if always_denied else "Policy does not permit this call."
    message = f"{tool.name} was not called. {rule.message if rule and rule.message else reason}"
    if decision.failure:
        message += f" The rule could not be checked: {shorten(decision.failure.reason, 160)}"
    advice = (
        "Do not call it again."
        if always_denied
        else "Do not repeat this call. Change it so that it is permitted, if you can."
    )
    return Error(Code.DENIED, message, f"{advice} If the task needs it, say so to the user.", rule=decision.rule_id)


def invalid_arguments(
    tool: Tool,
    violations: list[Violation],
    suggestion: dict[str, Any] | None = None,
    *,
    given: dict[str, Any] | None = None,
) -> Error:
    example = tool.example(given, {step for violation in violations for step in pointer_steps(violation.path)[:1]})
    is_shape = example is not None and not tool.examples
    count = len({violation.path for violation in violations} - {""})
    several = f"{count} arguments are" if 1 < count < MAX_VIOLATIONS else "the arguments are"
    wrong = "1 argument is" if count == 1 else several
    return Error(
        Code.INVALID_ARGUMENTS,
        f"{tool.name} was not called: {wrong} wrong.",
        "Correct the arguments and call again." + (_ONLY_A_SHAPE if is_shape else ""),
        violations=violations,
        example=example,
        example_is_shape=is_shape or None,
        suggested_arguments=suggestion,
    )
