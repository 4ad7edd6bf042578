"""Keeping a check from changing anything, though its tool has become a write since the check was accepted."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.guards.guard import Context, Guard
from callgate_registry.definition import Effect


class OnlyReads(Guard):
    @classmethod
    def build(cls, context: Context) -> Self | None:
        return None if context.tool.effect is Effect.READ else cls()

    def on_request(self, call: Call) -> Call:
        message = f"{call.tool_name} was not called: only a read can serve as a check."
        raise Refused(Error(Code.DENIED, message, "Check with a tool that reads."))
