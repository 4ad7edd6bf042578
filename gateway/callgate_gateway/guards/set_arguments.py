"""Supplying the arguments that a tool's `set` names, and refusing an agent's own value for one."""

from typing import Self

from msgspec.structs import replace

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Refused
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy import refusals, supplying
from callgate_gateway.policy.conditions import Expression, Failure
from callgate_gateway.policy.decision import agent_facts, tool_facts
from callgate_registry.rivals import refused
from callgate_registry.schemas import Violation
from callgate_registry.tool import Tool


class SetArguments(Guard):
    """Other spellings of a name are refused by `Tool.check`, which sees the arguments once they are repaired."""

    tool: Tool
    expressions: dict[str, Expression]

    @classmethod
    def build(cls, context: Context) -> Self | None:
        return cls.of(context.tool)

    @classmethod
    def of(cls, tool: Tool) -> Self | None:
        return cls(tool, supplying.expressions(tool)) if tool.supplied else None

    def on_request(self, call: Call) -> Call:
        tool, given = self.tool, call.arguments
        if violations := [self._refused(name, call) for name in self.expressions if name in given]:
            raise Refused(refusals.invalid_arguments(tool, violations, given=given))
        # From the call's own agent: a chain is shared by all tokens whose claims look the same to policy.
        facts = {"agent": agent_facts(call.agent), "run": {"id": call.run_id}}
        facts["tool"] = tool_facts(tool) | {"name": tool.first_name}  # A new name must not change what is sent.
        values = {name: expression.evaluate(facts) for name, expression in self.expressions.items()}
        for name, value in values.items():
            if isinstance(value, Failure):
                raise Refused(supplying.not_supplied(tool, name, supplying.cause(self.expressions[name], facts, value)))
            if value is None or not supplying.is_json(value):  # A null may be left out, and then nothing is fixed.
                raise Refused(supplying.not_supplied(tool, name, "its value is null, or is not JSON"))
        return replace(call, arguments=given | values)

    def _refused(self, name: str, call: Call) -> Violation:
        route, violation = self.tool.http, refused(name)
        for placeholder in route.template.names if route and call.api.name == "proxy" else ():
            if route and route.argument_for(placeholder) == name:  # A path cannot leave a segment out.
                return Violation(violation.path, f"This argument cannot be set. Write {{{placeholder}}} in the path.")
        return violation
