"""A call's two visits to the store: one before it is sent, and one after it ends."""

import msgspec

from gateway.call import IMPLICIT_RUN, Call
from gateway.clock import Clock
from gateway.errors import Code, Refused
from gateway.guards import duplicates, loops
from gateway.guards.fingerprints import Fingerprints
from gateway.store.protocol import Store, Transaction
from tool_registry.definition import Effect
from tool_registry.settings import Loop
from tool_registry.tool import Tool

# These say nothing of progress: the agent was told to wait, or never got as far as a call.
_NOT_STEPS = {Code.MALFORMED_REQUEST, Code.TOO_LARGE, Code.LOOP_DETECTED, Code.DUPLICATE_CALL}
_DEFAULT_LOOP = Loop()


class Ledger:
    def __init__(self, store: Store, fingerprints: Fingerprints, clock: Clock) -> None:
        self._store = store
        self._fingerprints = fingerprints
        self._clock = clock

    async def admit(self, call: Call, tool: Tool) -> None:
        call.fingerprint = self._fingerprints.of(call.tool_name, call.arguments)
        key = f"steps:{call.run_id}"

        def plan(txn: Transaction) -> list[str]:
            txn.fetch_log(key)
            return duplicates.claim(txn, call, tool, self._clock.now())

        call.marks, txn = await self._store.transact(call.agent.name, plan, durable=tool.effect is not Effect.READ)
        if count := self._repeats(call, txn.logs[key]):
            raise Refused(loops.loop_refusal(call.tool_name, count, None))

    async def settle(self, call: Call) -> None:
        error = call.error
        unfinished = call.abandoned or (call.result and call.result.needs_input)
        is_step = not (unfinished or (error and (error.code in _NOT_STEPS or error.retryable)))
        if not is_step and not call.marks:
            return
        call.fingerprint = call.fingerprint or self._fingerprints.of(call.tool_name, call.arguments)
        result = self._fingerprints.of_bytes(
            call.result.data if call.result else error.message.encode() if error else b""
        )
        key = f"steps:{call.run_id}"
        line = msgspec.json.encode(loops.Step(self._clock.now(), call.fingerprint, result))

        def plan(txn: Transaction) -> None:
            duplicates.settle(txn, call)
            if is_step:
                txn.fetch_log(key)
                txn.append(key, line, loops.HISTORY_STEPS, loops.IDLE_SECONDS)

        _, txn = await self._store.transact(call.agent.name, plan)
        if not is_step:
            return
        if error and not call.tries and (count := self._repeats(call, txn.logs[key])):
            call.error = loops.loop_refusal(call.tool_name, count, error)
        elif count := self._repeats(call, txn.logs[key] + line):
            call.notes.append(loops.loop_note(call.tool_name, count))

    def _repeats(self, call: Call, log: bytes) -> int:
        loop = call.tool.settings.loop if call.tool else _DEFAULT_LOOP
        if not isinstance(loop, Loop):
            return 0
        implicit = call.run_id == IMPLICIT_RUN
        return loops.count_repeats(log, call.fingerprint, self._clock.now(), repeats=loop.repeats, implicit=implicit)
