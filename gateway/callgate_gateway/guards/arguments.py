"""Validating and repairing a call's arguments before anything relies on them."""

from typing import Any, Self

from msgspec.structs import replace

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Error, Refused
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy import refusals, supplying
from callgate_gateway.policy.decision import CompiledPolicy
from callgate_gateway.upstreams.upstream import Upstream
from callgate_registry.routes import Unsendable
from callgate_registry.schemas import Violation
from callgate_registry.tool import Tool

_EMPTY: tuple[object, ...] = (None, [], {})


class Arguments(Guard):
    tool: Tool
    policy: CompiledPolicy
    upstream: Upstream | None

    @classmethod
    def build(cls, context: Context) -> Self:
        return cls(context.tool, context.policy, context.upstream)

    def on_request(self, call: Call) -> Call:
        tool = self.tool
        checked = tool.check(call.arguments, keep_nulls=call.api.keep_nulls)
        arguments = checked.arguments
        if checked.violations:
            raise Refused(self._invalid(arguments, checked.violations, checked.suggestion))
        try:
            request = self.upstream.prepare(tool, arguments) if self.upstream else None
        except Unsendable as unsendable:
            raise Refused(self._invalid(arguments, [unsendable.violation])) from None
        if request and call.request:  # The preconditions of a write through the reverse proxy.
            declared = {name.lower() for name in request.headers}
            request.headers |= {name: text for name, text in call.request.headers.items() if name not in declared}
        if request and (lost := request.lost):
            if unsent := sorted(lost & tool.supplied.keys()):
                raise Refused(supplying.not_supplied(tool, unsent[0], "its value is empty, and would not be sent"))
            # What leaves no trace in the request must not satisfy a rule.
            arguments = {name: value for name, value in arguments.items() if name not in lost or value not in _EMPTY}
        in_query = request is not None and request.body is None
        if self.policy.undeclared and (violations := list(self.policy.disguised(arguments, in_query=in_query))):
            raise Refused(self._invalid(arguments, violations))
        repaired, notes = call.repaired or checked.repaired, call.notes + checked.notes
        return replace(call, arguments=arguments, request=request, repaired=repaired, notes=notes)

    def _invalid(
        self, arguments: dict[str, Any], violations: list[Violation], suggestion: dict[str, Any] | None = None
    ) -> Error:
        for violation in violations:
            if name := self.tool.supplied_at(violation.path):  # The agent cannot correct it, and must not see it.
                return supplying.not_supplied(self.tool, name, "the tool does not take its value")
        return refusals.invalid_arguments(self.tool, violations, suggestion, given=arguments)
