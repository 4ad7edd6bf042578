"""Checking a result before the agent relies on it."""

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused, shorten
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.conditions import Failure, result_facts
from callgate_gateway.resilience.failures import after_bad_result
from callgate_registry.tool import Tool


def check_output(call: Call, tool: Tool, snapshot: Snapshot) -> None:
    assert call.result
    if call.result.needs_input:
        return
    advice = "Do not rely on it. Try other arguments or another tool."
    if tool.output_schema and (violations := tool.output_schema.violations(call.result.value)):
        message = f"{tool.name} ran, but its result is not in the form that it should have."
        raise Refused(
            Error(Code.INVALID_OUTPUT, message, after_bad_result(tool, advice), Executed.YES, violations=violations)
        )
    if expectation := snapshot.expectations.get(tool.name):
        facts = result_facts(expectation, tool.schema, call.arguments, call.result.value)
        if (outcome := expectation.test(facts)) is not True:
            verb = "could not be checked for" if isinstance(outcome, Failure) else "does not meet"
            message = f"{tool.name} ran, but its result {verb} what is expected of it: {shorten(expectation.text, 200)}"
            if isinstance(outcome, Failure) and outcome.over_budget:
                message += f" ({outcome.reason})"
            raise Refused(
                Error(
                    Code.INVALID_OUTPUT,
                    message,
                    after_bad_result(tool, advice),
                    Executed.YES,
                    detail=call.result.words(),
                )
            )
    documented = tool.documented_output if call.result.kind == "json" else None
    if documented and (violations := documented.violations(call.result.value)):
        call.notes.append(f"The result differs from the service's own documentation at {violations[0].path or '/'}.")
