"""Telling a resource or prompt that is missing or refused from one that failed."""

from typing import Self

from msgspec.structs import replace

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy import refusals
from callgate_gateway.upstreams.upstream import ERROR_CODE
from callgate_registry.offering import READ, Offering

_INVALID_PARAMS = -32602
_NO_RESOURCE = (-32002, -32601, _INVALID_PARAMS)


class Missing(Guard):
    tool: Offering

    @classmethod
    def build(cls, context: Context) -> Self | None:
        return cls(context.tool) if isinstance(context.tool, Offering) else None

    def on_result(self, call: Call, outcome: Outcome) -> None:
        if (error := outcome.error) is None:
            return
        if error is call.error and error.code is Code.DENIED:  # Policy was asked before an upstream was chosen.
            outcome.admission.verdict, outcome.admission.rule = "deny", error.rule
        code = outcome.result.value.get(ERROR_CODE) if outcome.result else None
        if self.tool.method == READ and code in _NO_RESOURCE:
            missing = refusals.no_such("resource", call.arguments["uri"])
            outcome.error = replace(missing, executed=error.executed, detail=error.detail)
        elif code == _INVALID_PARAMS:
            error.code = Code.INVALID_ARGUMENTS
