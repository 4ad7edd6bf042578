"""The kill switch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import msgspec

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused, not_found, shorten
from callgate_gateway.core.run import Run
from callgate_gateway.store.protocol import FOREVER, GLOBAL, Store, Transaction
from callgate_registry.offering import governed_as
from callgate_registry.tool import Tool

Scope = Literal["all", "agent", "tool", "upstream", "run"]

_HALTED = {"all": "all calls", "agent": "your calls", "tool": "this tool", "upstream": "its server", "run": "this run"}
_REASONS_TOLD = 3


def _reasons(reasons: list[str]) -> str:
    if len(reasons) < 2:
        return "".join(f" Their reason: {reason}" for reason in reasons)
    told, more = "; ".join(f'"{reason}"' for reason in reasons[:_REASONS_TOLD]), len(reasons) - _REASONS_TOLD
    return f" Their reasons: {told}{f'; and {more:,} more' if more > 0 else ''}."


class Halt(msgspec.Struct, frozen=True):
    id: str
    scope: Scope
    name: str | None
    agent: str | None  # Whose run it is.
    reason: str | None
    operator: str
    time: str

    @property
    def target(self) -> tuple[Scope, str | None, str | None]:
        return self.scope, self.name, self.agent

    def covers_tool(self, tool: Tool) -> bool:
        if self.scope != "tool":
            return (self.scope, self.name) == ("upstream", tool.upstream)
        # A method alone, as `resources/read`, stands for it on every upstream.
        return any(self.name in (name, name.partition(":")[0]) for name in (*tool.names, governed_as(tool)))

    def covers_caller(self, agent: str, run_id: str, lineage: Iterable[Run]) -> bool:
        if self.scope == "run":
            return self.agent == agent and self.name in (run_id, *(run.id for run in lineage))
        return self.scope in ("all", "agent") and self.name in (None, agent)

    def covers(self, call: Call, tool: Tool, lineage: Iterable[Run]) -> bool:
        return self.covers_caller(call.agent.name, call.run_id, lineage) or self.covers_tool(tool)


class HaltAnswer(Halt, frozen=True):
    """A halt that was just made or lifted."""

    warnings: tuple[str, ...] = ()


class Halts:
    """Kept in the store, and checked against a copy in memory."""

    def __init__(self, store: Store, on_halt: Callable[[], None]) -> None:
        self._store = store
        self._on_halt = on_halt
        self.active: list[Halt] = []

    def check(self, call: Call, tool: Tool, lineage: Sequence[Run] = (), executed: Executed = Executed.NO) -> None:
        """Raises Refused."""
        for halt in self.active:
            if halt.covers(call, tool, lineage):
                what = _HALTED[halt.scope]
                outcome = "was not called" if executed is Executed.NO else "was not tried again"
                reason = _reasons([each.reason for each in self.of_target(halt) if each.reason])
                message = f"{shorten(call.tool_name)} {outcome}: an operator has halted {what}.{reason}"
                advice = "Do not work around it. Stop and tell the user; only an operator can lift it."
                raise Refused(Error(Code.HALTED, message, advice, executed, retryable=True))

    async def refresh(self) -> None:
        await self._change(lambda halts: halts)

    async def add(self, halt: Halt) -> Halt:
        """Halts of one target stand side by side. One that its operator sends again, word for word, gives the first."""

        def repeated(halts: list[Halt]) -> Halt | None:
            said = halt.target, halt.operator, halt.reason
            return next((each for each in halts if (each.target, each.operator, each.reason) == said), None)

        return repeated(await self._change(lambda halts: halts if repeated(halts) else [*halts, halt])) or halt

    def of_target(self, halt: Halt) -> list[Halt]:
        return [each for each in self.active if each.target == halt.target]

    async def lift(self, halt_id: str) -> Halt:
        before = await self._change(lambda halts: [halt for halt in halts if halt.id != halt_id])
        lifted = next((halt for halt in before if halt.id == halt_id), None)
        if lifted is None:
            raise not_found(f'No halt has the id "{shorten(halt_id)}". It may have been lifted already.')
        return lifted

    async def _change(self, change: Callable[[list[Halt]], list[Halt]]) -> list[Halt]:
        def body(txn: Transaction) -> tuple[list[Halt], list[Halt]]:
            before = msgspec.json.decode(txn.get("halts") or b"[]", type=list[Halt])
            if (after := change(before)) != before:
                txn.put("halts", msgspec.json.encode(after), FOREVER)
            return before, after

        before, after = await self._store.transact(GLOBAL, body, sync=True)
        known, self.active = self.active, after
        if after != known and not set(after) <= set(known):
            self._on_halt()
        return before
