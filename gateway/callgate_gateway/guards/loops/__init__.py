"""Noticing a run that makes no progress.

Arguments alone say nothing: a coding agent reruns one test after each edit. What counts is the same call getting the
same result with nothing new in between.
"""

from math import ceil
from typing import Self

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.core.plurals import counted
from callgate_gateway.core.result import Result
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.guards.loops import likeness, patterns
from callgate_gateway.guards.loops.history import (
    LOG_PREFIX,
    NEW_KINDS,
    NEW_SUCCESS,
    OUTAGE,
    Entry,
    Kind,
    append,
    decode,
)
from callgate_gateway.guards.loops.patterns import Loop
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

_CALL_CHARS = 10
_RESULT_CHARS = 8
_IMPLICIT_MEMORY_SECONDS = 60
_FIRST_WAIT_SECONDS = 5
_LONGEST_WAIT_SECONDS = 60
# On top of `repeats`, for a try that may really end otherwise: with other arguments, or after an outage.
_ALLOWANCE = 2
_REJECTIONS = {Code.INVALID_ARGUMENTS, Code.DENIED, Code.UNKNOWN_TOOL, Code.IDEMPOTENCY_CONFLICT}
_OUTAGES = {Code.UPSTREAM_FAILED, Code.UPSTREAM_TIMEOUT}
_FAILURES = {Code.TOOL_ERROR, Code.INVALID_OUTPUT, *_OUTAGES}


class Loops(Guard):
    tool: Tool  # The agent's own text is never stored, so an unknown tool goes by one name.
    repeats: int | None  # None where it is never refused, though its calls still count as progress for others.
    fingerprints: Fingerprints

    @classmethod
    def build(cls, context: Context) -> Self:
        setting = context.tool.settings.loop
        return cls(context.tool, None if isinstance(setting, bool) else setting.repeats, context.services.fingerprints)

    def confirm(self, call: Call, hold: None, txn: Transaction, admission: Admission) -> None:
        """History changes with every call, so a transaction that read it would always conflict."""
        history = txn.logs[LOG_PREFIX + call.run_id]
        loop = None if self.tool.polling else self._find(call, call.fingerprint[:_CALL_CHARS], history)
        # A call that was rejected before and has got this far now has been fixed, or policy has changed.
        if loop is None or loop.tries[-1].kind == Kind.REJECTED:
            return
        error = Error(Code.LOOP_DETECTED, f"{call.tool_name} was not called: it {_pattern(loop)}.", _advice(loop))
        if self._may_wait(loop):
            if (seconds := _seconds_left(loop, history, txn.now)) <= 0:
                return
            error.retryable, error.retry_after = True, seconds
            error.next_step += f" If you are waiting for something to change, call again in {seconds} s."
        raise Refused(error)

    def on_result(self, call: Call, outcome: Outcome) -> bytes | None:
        """Adds a warning, or makes a repeated rejection a loop. Returns the line to add to the history."""
        if (made := self._entry(call, outcome)) is None:
            return None
        history, error = outcome.admission.logs[LOG_PREFIX + call.run_id], outcome.error
        if made.kind is Kind.TOLD_TO_WAIT:
            # Only the first is kept: asking again too early neither lengthens the wait nor pushes the loop out.
            loop = self._find(call, made.call, history)
            return made.encode() if loop and _told_to_wait_at(loop, history) is None else None
        if error and made.kind is Kind.REJECTED:
            loop = self._find(call, made.call, history)
            if loop and loop.tries[-1].result == made.result:
                message = f"{shorten(call.tool_name)} {_pattern(loop)}. {error.message}"
                outcome.error = msgspec.structs.replace(error, code=Code.LOOP_DETECTED, message=message)
                return made.encode()
        line = made.encode(after=history)
        if made.kind not in NEW_KINDS and (loop := self._find(call, made.call, history + line)):
            outlook = "must wait" if loop.excess and self._may_wait(loop) else "will be refused"
            outcome.notes.append(f"{shorten(call.tool_name)} {_pattern(loop)}. The next such call {outlook}.")
        return line

    def settle(self, call: Call, line: bytes | None, outcome: Outcome, txn: Transaction) -> None:
        if line:
            append(txn, call.run_id, line)

    def _entry(self, call: Call, outcome: Outcome) -> Entry | None:
        """None for what says nothing of progress: a limit, a halt, a pending approval, a transient fault."""
        tool, error, result = self.tool, outcome.error, outcome.result
        if outcome.abandoned or outcome.replay_of or outcome.needs_input:
            return None
        kind = Kind.SUCCESS if error is None else Kind.FAILURE if outcome.is_refuted else _kind_of(error)
        if kind is None:
            return None
        if tool.polling and kind in (Kind.SUCCESS, Kind.FAILURE):
            kind = Kind.NEW_SUCCESS  # Waiting is its work, so the calls between two polls are no loop either.
        fingerprint = call.fingerprint or self.fingerprints.of(call.tool_name, call.arguments)
        made = Entry(int(outcome.ended), fingerprint[:_CALL_CHARS], "", kind, tool.name)
        if error is None:
            # A new id or time is what a read or a call with no arguments is for. For any other it is only a receipt.
            mask = likeness.NOISE if tool.effect is Effect.READ or not call.arguments else likeness.MADE
            learnt = likeness.masked(result.data or _named_by(result), mask) if result else b""
            made.result = self.fingerprints.of_bytes(learnt)[:_RESULT_CHARS]
        elif kind is not Kind.TOLD_TO_WAIT:
            made.result = self.fingerprints.of_bytes(_failure(call, error, result))[:_RESULT_CHARS]
            if error.code in _OUTAGES or outcome.is_refuted:  # The very same call may well work next time.
                made.result = OUTAGE + made.result[1:]
            if kind is not Kind.NEW_SUCCESS and call.run_id != IMPLICIT_RUN:
                made.sketch = likeness.sketch(call.arguments, self.fingerprints)
        return made

    def _find(self, call: Call, made: str, history: bytes) -> Loop | None:
        if (repeats := self.repeats) is None:
            return None
        tool, named, limit = self.tool.name, call.run_id != IMPLICIT_RUN, repeats + _ALLOWANCE
        repeated = history.count(made.encode()) >= repeats
        failing = named and history.count(f" {tool} ".encode(), history.rfind(NEW_SUCCESS) + 1) >= limit
        if not (repeated or failing):
            return None
        steps = [step for step in decode(history) if step.kind != Kind.TOLD_TO_WAIT]
        if any(step.call == made and step.met_outage for step in steps):
            repeats = limit
        if not named:
            # Many tasks may share this run, and only an unbroken pattern is likely to be the work of one.
            recent = [step for step in steps if step.time > call.started - _IMPLICIT_MEMORY_SECONDS]
            return patterns.cycle(recent, made, repeats)
        if repeated and (loop := patterns.cycle(steps, made, repeats) or patterns.stall(steps, made, repeats)):
            return loop
        sketch = likeness.sketch(call.arguments, self.fingerprints) if failing else None
        return patterns.variations(steps, tool, sketch, limit) if sketch else None

    def _may_wait(self, loop: Loop) -> bool:
        """A read may be waiting for the world to change, an outage may end, and an untried variation may work."""
        last = loop.tries[-1]
        return (self.tool.effect is Effect.READ or loop.varied or last.met_outage) and last.kind != Kind.REJECTED


def _kind_of(error: Error) -> Kind | None:
    if error.code is Code.LOOP_DETECTED:
        return Kind.TOLD_TO_WAIT if error.retryable else None
    if error.retryable:
        return None
    return Kind.REJECTED if error.code in _REJECTIONS else Kind.FAILURE if error.code in _FAILURES else None


def _named_by(result: Result) -> bytes:
    """An answer with no body tells what is new in its headers."""
    return " ".join(filter(None, map(result.headers.get, ("location", "etag", "last-modified")))).encode()


def _failure(call: Call, error: Error, result: Result | None) -> bytes:
    """What the agent learnt from it."""
    parts = [error.message.encode(), *(violation.path.encode() for violation in error.violations or ())]
    if result:
        parts.append(likeness.masked(result.data, likeness.RECEIPTS, likeness.echoes_of(call.arguments)))
        if result.status == 404:
            # Looking up one numbered thing after another is batch work, even if none of them exists.
            parts.append(likeness.numbers_in(likeness.values_of(call.arguments)))
    return b"\0".join(parts)


def _seconds_left(loop: Loop, history: bytes, now: float) -> int:
    wait, last = min(_FIRST_WAIT_SECONDS << loop.excess, _LONGEST_WAIT_SECONDS), loop.tries[-1].time
    if now - last >= _LONGEST_WAIT_SECONDS:
        return 0
    if (told := _told_to_wait_at(loop, history)) is None:
        return wait  # A model may think for longer than the first wait, and must still be told once.
    return min(wait, ceil(max(told, last) + wait - now))


def _told_to_wait_at(loop: Loop, history: bytes) -> int | None:
    """When the agent was first refused in this loop."""
    steps, last = decode(history), loop.tries[-1]
    for step in steps[steps.index(loop.tries[0]) :]:
        if step.kind == Kind.TOLD_TO_WAIT and (step.tool == last.tool if loop.varied else step.call == last.call):
            return step.time
    return None


def _pattern(loop: Loop) -> str:
    count = len(loop.tries)
    kind = loop.tries[-1].kind
    if kind == Kind.REJECTED:
        what = "has been refused for the same reason"
    else:
        what = "has failed the same way" if kind in (Kind.FAILURE, Kind.NEW_FAILURE) else "has given the same result"
    text = f"{what} {counted(count, 'time')} for {'nearly the same' if loop.varied else 'these'} arguments"
    return f"{text}, in the cycle {shorten(' → '.join(loop.turn), 200)}" if len(loop.turn) > 1 else text


def _advice(loop: Loop) -> str:
    if loop.varied:
        return "Small changes are not helping. Read the last error, check what it depends on, or try another tool."
    if len(loop.turn) > 1:
        return "These steps change nothing. Change one of them, try another approach, or tell the user what blocks you."
    if loop.tries[-1].kind in (Kind.FAILURE, Kind.NEW_FAILURE):
        return "Read the last error, and change the arguments or fix its cause. Or tell the user what blocks you."
    return "Use the result you already have, change the arguments, or try another approach."
