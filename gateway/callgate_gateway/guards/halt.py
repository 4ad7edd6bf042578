"""Refusing what an operator has halted."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.runs.halts import Halts
from callgate_registry.tool import Tool


class KillSwitch(Guard):
    """The sender asks again before each attempt: a halt may come meanwhile, or name a parent run."""

    halts: Halts
    tool: Tool

    @classmethod
    def build(cls, context: Context) -> Self:
        return cls(context.services.halts, context.tool)

    def on_request(self, call: Call) -> Call:
        if self.halts.active:
            self.halts.check(call, self.tool)
        return call
