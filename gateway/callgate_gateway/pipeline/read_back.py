"""A write's `before` and `verify`: reading what it will change, and reading back what it should have done.

The tool       The check                  The write
answered       passes                     succeeds
answered       fails                      is `invalid_output`
did not        passes, and failed before  succeeds, with a note
did not        fails, and is conclusive   did not happen, so the sender may try again
anything else                             stays as it was
"""

import logging

import msgspec
from msgspec import UNSET, Struct

from callgate_gateway.core.call import Call, Purpose
from callgate_gateway.core.errors import Executed, Refused
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Outcome, Verified
from callgate_gateway.core.result import json_result
from callgate_gateway.guards.guard import Context
from callgate_gateway.pipeline import read_back_messages as messages
from callgate_gateway.pipeline.children import Execute, call_step, why_not
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.tool_steps import Known, StepFailure, holds, reads
from callgate_gateway.runs.inheritance import in_scope, scope_of
from callgate_registry.definition import Step, Verify

log = logging.getLogger("callgate")

_FIRST_WAIT_SECONDS = 0.1


class Reading(Struct, frozen=True):
    held: bool | None  # None if the check could not run.
    why: str = ""  # If so. Any agent may be told this.
    is_misfit: bool = False  # The tool answered, without what `expect` reads.


async def check(
    execute: Execute, parent: Call, verify: Verify, known: Known, snapshot: Snapshot, purpose: Purpose = Purpose.VERIFY
) -> Reading:
    """One read."""
    try:
        answer = await call_step(execute, parent, purpose, verify, known, snapshot)
    except StepFailure as failure:
        _log(parent, failure)
        return Reading(None, messages.NO_ARGUMENTS)
    return Reading(None, why_not(answer)) if answer.error else await _judge(verify, known, answer.value)


async def _judge(verify: Verify, known: Known, result: object) -> Reading:
    try:
        return Reading(await offload(len(msgspec.json.encode((known, result))), holds, verify, known, result))
    except StepFailure as failure:
        if failure.over_budget:
            return Reading(None, "there is too much to compare")
        if result is None:  # Nothing is there, so it has none of the fields that it should have.
            return Reading(False)
        return Reading(None, "what was read lacks something that the check compares", is_misfit=True)


class ReadBack(Struct):
    """Serves one call."""

    call: Call
    outcome: Outcome
    context: Context
    snapshot: Snapshot

    async def prepare(self) -> None:
        """Raises Refused if `before` cannot be read: the write could be neither checked nor undone."""
        before, verify = self.context.tool.before, self.context.tool.verify
        if before and (self.call.purpose is not Purpose.UNDO or reads(verify, "before")):
            await self._read_before(before)
        if verify and not reads(verify, "written"):  # Else it is of no use for a lost answer.
            if self.outcome.before is not UNSET and before and (before.tool, before.args) == (verify.tool, verify.args):
                reading = await _judge(verify, self._known(), self.outcome.before)
            else:
                reading = await self._check(verify)
            self.outcome.held_before = False if reading.is_misfit else reading.held

    async def after_answer(self) -> None:
        """For a write that its tool took for a success. Raises Refused if it shows no effect."""
        outcome, tool = self.outcome, self.context.tool
        if outcome.result:
            outcome.written = outcome.result.content
        if (verify := tool.verify) is None:
            return
        reading = await self._check_patiently(verify)
        if reading.held is None:
            outcome.verified = Verified.UNCHECKED
            outcome.notes.append(messages.unchecked(reading.why))
        elif reading.held:
            outcome.verified = Verified.PASSED
        else:
            outcome.verified = Verified.FAILED
            if verify.conclusive:
                outcome.executed = Executed.NO
            raise Refused(messages.no_effect(self.call, tool, verify, outcome.executed, self._reader(verify)))

    async def after_silence(self) -> None:
        """For a write whose outcome is unknown. Changes `outcome.executed` if the check settles it."""
        outcome, verify = self.outcome, self.context.tool.verify
        if verify is None:
            return
        reading = (
            Reading(None, messages.NEEDS_ANSWER) if reads(verify, "written") else await self._check_patiently(verify)
        )
        if reading.held is None:
            outcome.verified, note = Verified.UNCHECKED, messages.unchecked(reading.why)
        elif not reading.held:
            outcome.verified, note = Verified.FAILED, messages.ABSENT if verify.conclusive else messages.NOT_YET
            if verify.conclusive:
                outcome.executed = Executed.NO
            elif reader := self._reader(verify):
                note += f" Read the current state with {reader}."
        elif outcome.held_before:
            outcome.verified, note = Verified.HELD_BEFORE, messages.HELD_BEFORE
        elif outcome.held_before is None:
            outcome.verified, note = Verified.UNCHECKED, messages.MAY_HAVE_HELD
        else:
            outcome.verified, note = Verified.PASSED, messages.RECOVERED
            outcome.executed, outcome.recovered, outcome.result = Executed.YES, True, json_result({"verified": True})
        outcome.notes.append(note)

    def send_again(self) -> None:
        """What was found of the last round says nothing of the next."""
        self.outcome.verified = None
        self.outcome.notes.remove(messages.ABSENT)

    async def _read_before(self, before: Step) -> None:
        call, tool = self.call, self.context.tool
        try:
            answer = await call_step(self._execute, call, Purpose.BEFORE, before, self._known(), self.snapshot)
        except StepFailure as failure:
            _log(call, failure)
            raise Refused(messages.not_read(tool, None)) from None
        if answer.error:
            raise Refused(messages.not_read(tool, answer.error, may_quote=self._may_see(before)))
        self.outcome.before = answer.value

    async def _check_patiently(self, verify: Verify) -> Reading:
        """A check is false only once a read that began after the lag says so."""
        clock, wait, left = self.context.services.clock, _FIRST_WAIT_SECONDS, verify.within
        deadline = clock.monotonic() + left
        while True:
            reading = await self._check(verify)
            if reading.held or (reading.held is None and not reading.is_misfit) or left <= 0:
                break
            left = min(left, deadline - clock.monotonic())
            await clock.sleep(pause := max(0, min(wait, left)))
            wait, left = 2 * wait, left - pause
        if reading.is_misfit:
            log.warning("The verify of %s could not evaluate its expect, in call %s", self.call.tool_name, self.call.id)
        if reading.held is False and self._is_resend and reads(verify, "before"):
            return Reading(None, messages.RESENT)
        return reading

    async def _check(self, verify: Verify) -> Reading:
        execute = self._execute_to_deadline if self.outcome.executed is Executed.UNKNOWN else self._execute
        return await check(execute, self.call, verify, self._known(), self.snapshot)

    async def _execute_to_deadline(self, read: Call, snapshot: Snapshot) -> Outcome:
        """What lost a write's answer, such as a restart, often fails reads too, and only a read can end the doubt."""
        return await self._execute(msgspec.structs.replace(read, retries_to_deadline=True), snapshot)

    def _known(self) -> Known:
        return Known.of(self.context.tool, self.call, self.outcome)

    @property
    def _execute(self) -> Execute:
        return self.context.services.execute

    @property
    def _is_resend(self) -> bool:
        """It went under the key of an earlier call, whose effect `before` may already have shown."""
        return self.outcome.admission.is_resend

    def _may_see(self, step: Step) -> bool:
        """Whether the agent could make that read whatever its arguments, and would leave no mark on its run by it."""
        if not self._reader(step):
            return False
        tool = self.snapshot.tools[step.tool]
        policy = self.snapshot.policy.compile(self.call.agent, tool)
        is_granted = any(rule.grants and rule.when is None for rule in policy.rules)
        return is_granted and not (tool.labels or tool.untrusted or (policy.reads_call and tool.open_world))

    def _reader(self, step: Step) -> str | None:
        """The step's tool, if the agent may call it too."""
        tool, scope = self.snapshot.tools.get(step.tool), scope_of(self.outcome.admission.lineage)
        return tool.name if tool and self.snapshot.offers(self.call.agent, tool) and in_scope(scope, tool) else None


def _log(call: Call, failure: StepFailure) -> None:
    log.warning("For call %s of %s, this could not be evaluated: %s", call.id, call.tool_name, failure.expression.text)
