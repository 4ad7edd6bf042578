"""Refusing a tool that this agent cannot call at all, whatever the arguments."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Refused
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy import refusals
from callgate_gateway.policy.decision import CompiledPolicy
from callgate_registry.definition import Effect
from callgate_registry.schemas import Schema
from callgate_registry.tool import Tool

UNKNOWN_TOOL = Tool("(unknown)", "", None, Effect.READ, Schema(True))  # No tool can have this name.


class Access(Guard):
    tool: Tool
    policy: CompiledPolicy
    unlisted_prefixes: tuple[str, ...]

    @classmethod
    def build(cls, context: Context) -> Self | None:
        tool, policy = context.tool, context.policy
        refuses = tool is UNKNOWN_TOOL or policy.always_denied or tool.held_back
        return cls(tool, policy, context.unlisted_prefixes) if refuses else None

    def on_request(self, call: Call) -> Call:
        if self.tool is UNKNOWN_TOOL:
            unlisted = call.tool_name.startswith(self.unlisted_prefixes)
            raise Refused((refusals.not_listed_yet if unlisted else refusals.unknown_tool)(call.tool_name))
        if denial := self.policy.always_denied:
            raise Refused(refusals.denied(self.tool, denial, always_denied=True))
        raise Refused(refusals.held_back(self.tool))

    def on_result(self, call: Call, outcome: Outcome) -> None:
        denial, admission = self.policy.always_denied, outcome.admission
        if denial and outcome.error and outcome.error.code is Code.DENIED:
            admission.rule, admission.verdict = denial.rule_id, denial.verdict
            if self.policy.shadow_rules:
                admission.shadow = self.policy.shadows(self.policy.facts_for(self.tool, call.arguments, call.started))
