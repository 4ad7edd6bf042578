"""What a loop means for a call: a note, a wait or a refusal."""

from math import ceil

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.errors import Code, Error, shorten
from callgate_gateway.core.result import HttpReply
from callgate_gateway.guards.loops import likeness, patterns
from callgate_gateway.guards.loops.history import (
    CALL_CHARS,
    OUTAGE,
    RESULT_CHARS,
    Kind,
    Step,
    decode,
    mark_if_new,
    times_made,
    uses_since_new_success,
)
from callgate_gateway.guards.loops.patterns import Loop
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_registry import settings
from callgate_registry.definition import Effect

_IMPLICIT_MEMORY_SECONDS = 60
_FIRST_WAIT_SECONDS = 5
_LONGEST_WAIT_SECONDS = 60
# On top of `repeats`, for a try that may really end otherwise: with other arguments, or after an outage.
_ALLOWANCE = 2
_DEFAULTS = settings.Loop()
_REJECTIONS = {Code.INVALID_ARGUMENTS, Code.DENIED, Code.UNKNOWN_TOOL, Code.IDEMPOTENCY_CONFLICT}
_OUTAGES = {Code.UPSTREAM_FAILED, Code.UPSTREAM_TIMEOUT}
_FAILURES = {Code.TOOL_ERROR, Code.INVALID_OUTPUT, *_OUTAGES}


def refusal(call: Call, history: bytes, fingerprints: Fingerprints, now: float) -> Error | None:
    """Before a call is sent."""
    assert call.tool
    loop = None if call.tool.polling else _find(call, history, fingerprints, now)
    # A call that was rejected before and has got this far now has been mended, or policy has changed.
    if loop is None or loop.tries[-1].kind == Kind.REJECTED:
        return None
    error = Error(Code.LOOP_DETECTED, f"{call.tool_name} was not called: it {_pattern(loop)}.", _advice(loop))
    if _may_wait(call, loop):
        if (seconds := _seconds_left(loop, history, now)) <= 0:
            return None
        error.retryable, error.retry_after = True, seconds
        error.next_step += f" If you are waiting for something to change, call again in {seconds} s."
    return error


def step(call: Call, fingerprints: Fingerprints, now: float) -> bytes | None:
    """The line that a finished call adds to its run's history, if it says anything of progress."""
    if (kind := _kind(call)) is None:
        return None
    made = Step(int(now), call.fingerprint[:CALL_CHARS], "", kind, _tool_name(call))
    if kind is not Kind.TOLD_TO_WAIT:
        made.result = fingerprints.of_bytes(_answer(call))[:RESULT_CHARS]
    if call.error and call.error.code in _OUTAGES:
        made.result = OUTAGE + made.result[1:]
    if kind in (Kind.FAILURE, Kind.REJECTED) and call.run_id != IMPLICIT_RUN:
        made.sketch = likeness.sketch(call.arguments, fingerprints)
    return made.encode()


def review(call: Call, history: bytes, line: bytes, fingerprints: Fingerprints, now: float) -> bytes | None:
    """Adds a warning to a finished call, or makes a repeated rejection a loop. Returns the line to store."""
    made = Step.decode(line)
    if made.kind == Kind.TOLD_TO_WAIT:
        # Only the first is kept: asking again too early neither lengthens the wait nor pushes the loop out of memory.
        loop = _find(call, history, fingerprints, now)
        return line if loop and _told_to_wait_at(loop, history) is None else None
    if call.error and made.kind == Kind.REJECTED:
        loop = _find(call, history, fingerprints, now)
        if loop and loop.tries[-1].result == made.result:
            message = f"{shorten(call.tool_name)} {_pattern(loop)}. {call.error.message}"
            call.error = msgspec.structs.replace(call.error, code=Code.LOOP_DETECTED, message=message)
            return line
    mark_if_new(made, history)
    line = made.encode()
    if not made.is_new and (loop := _find(call, history + line, fingerprints, now)):
        outlook = "must wait" if loop.excess and _may_wait(call, loop) else "will be refused"
        call.notes.append(f"{shorten(call.tool_name)} {_pattern(loop)}. The next such call {outlook}.")
    return line


def _find(call: Call, history: bytes, fingerprints: Fingerprints, now: float) -> Loop | None:
    setting = call.tool.settings.loop if call.tool else _DEFAULTS
    if isinstance(setting, bool):
        return None
    repeats, made, tool = setting.repeats, call.fingerprint[:CALL_CHARS], _tool_name(call)
    named, limit = call.run_id != IMPLICIT_RUN, repeats + _ALLOWANCE
    repeated = times_made(history, made) >= repeats
    failing = named and uses_since_new_success(history, tool) >= limit
    if not (repeated or failing):
        return None
    steps = [step for step in decode(history) if step.kind != Kind.TOLD_TO_WAIT]
    if any(step.call == made and step.met_outage for step in steps):
        repeats = limit
    if not named:
        # Many tasks may share this run, and only an unbroken pattern is likely to be the work of one.
        return patterns.cycle([step for step in steps if step.time > now - _IMPLICIT_MEMORY_SECONDS], made, repeats)
    if repeated and (loop := patterns.cycle(steps, made, repeats) or patterns.stall(steps, made, repeats)):
        return loop
    return patterns.variations(steps, tool, likeness.sketch(call.arguments, fingerprints), limit) if failing else None


def _kind(call: Call) -> Kind | None:
    """None for what says nothing of the agent's progress: a limit, a halt, a pending approval, a passing fault."""
    error = call.error
    if call.abandoned or call.replay_of or (call.result and call.result.needs_input):
        return None
    if error and error.code is Code.LOOP_DETECTED:
        return Kind.TOLD_TO_WAIT if error.retryable else None
    if error and (error.retryable or error.code not in _REJECTIONS | _FAILURES):
        return None
    if error and error.code in _REJECTIONS:
        return Kind.REJECTED
    if call.tool and call.tool.polling:
        return Kind.NEW_SUCCESS  # Waiting is its work, so the calls between two polls are no loop either.
    return Kind.FAILURE if error else Kind.SUCCESS


def _answer(call: Call) -> bytes:
    """What the agent learnt from the call."""
    error, result = call.error, call.result
    if error is None:
        # A new id or time is what a read or a call with no arguments is for. For any other write it is only a receipt.
        asked_for = not call.arguments or (call.tool is not None and call.tool.effect is Effect.READ)
        return likeness.masked(result.data, likeness.NOISE if asked_for else likeness.MADE) if result else b""
    parts = [error.message.encode(), *(violation.path.encode() for violation in error.violations or ())]
    if result:
        parts.append(likeness.masked(result.data, likeness.RECEIPTS, likeness.echoes_of(call.arguments)))
        if isinstance(result.reply, HttpReply) and result.reply.status == 404:
            # Looking up one numbered thing after another is batch work, even if none of them exists.
            parts.append(likeness.numbers_in(likeness.values_of(call.arguments)))
    return b"\0".join(parts)


def _tool_name(call: Call) -> str:
    return call.tool.name if call.tool else "(unknown)"  # The agent's own text is never stored.


def _may_wait(call: Call, loop: Loop) -> bool:
    """A read may be waiting for the world to change, an outage may end, and an untried variation may work."""
    is_read = call.tool is not None and call.tool.effect is Effect.READ
    return (is_read or loop.varied or loop.tries[-1].met_outage) and loop.tries[-1].kind != Kind.REJECTED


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
    text = f"{what} {count} times for {'nearly the same' if loop.varied else 'these'} arguments"
    return f"{text}, in the cycle {shorten(' → '.join(loop.turn), 200)}" if len(loop.turn) > 1 else text


def _advice(loop: Loop) -> str:
    if loop.varied:
        return "Small changes are not helping. Read the last error, check what it depends on, or try another tool."
    if len(loop.turn) > 1:
        return "These steps change nothing. Change one of them, try another approach, or tell the user what blocks you."
    if loop.tries[-1].kind in (Kind.FAILURE, Kind.NEW_FAILURE):
        return "Read the last error, and change the arguments or mend its cause. Or tell the user what blocks you."
    return "Use the result you already have, change the arguments, or try another approach."
