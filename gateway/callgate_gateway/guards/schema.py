"""Checking a call's arguments before anything relies on them."""

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Refused
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy import refusals
from callgate_gateway.policy.decision import CompiledPolicy
from callgate_registry.routes import Unsendable
from callgate_registry.tool import Tool


def validate(call: Call, tool: Tool, compiled: CompiledPolicy, snapshot: Snapshot) -> None:
    checked = tool.check(call.arguments, keep_nulls=call.door == "proxy")
    if checked.violations:
        raise Refused(refusals.invalid_arguments(tool, checked.violations, checked.suggestion, given=checked.arguments))
    call.arguments, call.repaired = checked.arguments, checked.repaired
    call.notes += checked.notes
    try:
        call.request = snapshot.upstreams[tool.upstream].prepare(tool, call.arguments) if tool.route else None
    except Unsendable as unsendable:
        raise Refused(refusals.invalid_arguments(tool, [unsendable.violation], given=call.arguments)) from None
    if call.request and (lost := call.request.lost):
        # What leaves no trace in the request must not satisfy a rule.
        given = call.arguments.items()
        call.arguments = {name: value for name, value in given if not (name in lost and value in (None, [], {}))}
    if compiled.undeclared:
        in_query = call.request is not None and call.request.body is None
        if violations := list(compiled.disguised(call.arguments, in_query=in_query)):
            raise Refused(refusals.invalid_arguments(tool, violations, given=call.arguments))
