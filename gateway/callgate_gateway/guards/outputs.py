"""Checking a result before the agent relies on it."""

from typing import Any, Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed, shorten
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy.conditions import Expression, Failure, result_facts
from callgate_gateway.resilience.error_messages import after_bad_result
from callgate_registry.tool import Tool


class OutputChecks(Guard):
    tool: Tool
    expectation: Expression | None

    @classmethod
    def build(cls, context: Context) -> Self | None:
        tool, expectation = context.tool, context.expectation
        return cls(tool, expectation) if tool.output_schema or tool.documented_output or expectation else None

    def on_result(self, call: Call, outcome: Outcome) -> None:
        tool, result = self.tool, outcome.result
        if result is None or outcome.error or outcome.needs_input or outcome.replay_of or outcome.recovered:
            return
        if tool.output_schema and (violations := tool.output_schema.violations(result.content)):
            outcome.error = self._invalid("is not in the form that it should have.", violations=violations)
        elif self.expectation and (fault := self._unmet(self.expectation, call, result.content)):
            outcome.error = self._invalid(fault, detail=result.words())
        elif tool.documented_output and result.kind == "json":
            for violation in tool.documented_output.violations(result.value)[:1]:
                where = violation.path or "/"
                outcome.notes.append(f"The result differs from the service's own documentation at {where}.")

    def _unmet(self, expectation: Expression, call: Call, content: Any) -> str | None:
        met = expectation.test(result_facts(expectation, self.tool.schema, call.arguments, content))
        expected = f"what is expected of it: {shorten(expectation.text, 200)}"
        if isinstance(met, Failure):
            return f"could not be checked for {expected}" + (f" ({met.reason})" if met.over_budget else "")
        return None if met else f"does not meet {expected}"

    def _invalid(self, fault: str, **fields: Any) -> Error:
        advice = after_bad_result(self.tool, "Do not rely on it. Try other arguments or another tool.")
        return Error(
            Code.INVALID_OUTPUT, f"{self.tool.name} ran, but its result {fault}", advice, Executed.YES, **fields
        )
