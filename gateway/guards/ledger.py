"""A call's two visits to the store: one before it is sent, and one after it ends."""

import msgspec

from gateway.call import IMPLICIT_RUN, Call
from gateway.clock import Clock
from gateway.errors import Code, Refused
from gateway.guards import loops
from gateway.guards.fingerprints import Fingerprints
from gateway.store.protocol import Store, Transaction
from tool_registry.settings import Loop

# These say nothing of progress: the agent was told to wait, or never got as far as a call.
_NOT_STEPS = {Code.MALFORMED_REQUEST, Code.TOO_LARGE, Code.LOOP_DETECTED}
_DEFAULT_LOOP = Loop()


class Ledger:
    def __init__(self, store: Store, fingerprints: Fingerprints, clock: Clock) -> None:
        self._store = store
        self._fingerprints = fingerprints
        self._clock = clock

    async def admit(self, call: Call) -> None:
        call.fingerprint = self._fingerprints.of(call.tool_name, call.arguments)
        key = f"steps:{call.run_id}"
        _, txn = await self._store.transact(call.agent.name, lambda txn: txn.fetch_log(key))
        if count := self._repeats(call, txn.logs[key]):
            raise Refused(loops.loop_refusal(call.tool_name, count, None))

    async def settle(self, call: Call) -> None:
        error = call.error
        if call.result and call.result.needs_input:
            return
        if call.abandoned or (error and (error.code in _NOT_STEPS or error.retryable)):
            return
        call.fingerprint = call.fingerprint or self._fingerprints.of(call.tool_name, call.arguments)
        result = self._fingerprints.of_bytes(
            call.result.data if call.result else error.message.encode() if error else b""
        )
        key = f"steps:{call.run_id}"
        line = msgspec.json.encode(loops.Step(self._clock.now(), call.fingerprint, result))

        def plan(txn: Transaction) -> None:
            txn.fetch_log(key)
            txn.append(key, line, loops.HISTORY_STEPS, loops.IDLE_SECONDS)

        _, txn = await self._store.transact(call.agent.name, plan)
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
