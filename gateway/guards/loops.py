"""Noticing a run that makes no progress.

Arguments alone say nothing: a coding agent reruns one test after each edit. What counts is the same call getting the
same result with nothing new in between.
"""

from collections.abc import Sequence

import msgspec

from gateway.call import IMPLICIT_RUN, Call
from gateway.errors import Code, Error
from gateway.guards.fingerprints import Fingerprints
from tool_registry.settings import Loop

HISTORY_STEPS = 100
IDLE_SECONDS = 1800
IMPLICIT_MEMORY_SECONDS = 60
_SPREAD_ALLOWANCE = 2  # Repeats that are let pass on top of the setting when new things happen between them.
_MAX_CYCLE = 5
_NOT_STEPS = {
    "interrupted",
    "input_required",
    Code.MALFORMED_REQUEST,
    Code.TOO_LARGE,
    Code.LOOP_DETECTED,
    Code.DUPLICATE_CALL,
    Code.BUDGET_EXCEEDED,
    Code.RATE_LIMITED,
    Code.HALTED,
}


class Step(msgspec.Struct, array_like=True):
    time: float
    call: str
    result: str


_decode_steps = msgspec.json.Decoder(Step).decode_lines


def count_repeats(log: bytes, call: str, now: float, *, repeats: int, implicit: bool) -> int:
    """How often `call` has got its latest result, if that is often enough to be a loop; else 0."""
    if log.count(call.encode()) < repeats:
        return 0
    steps = _remembered(_decode_steps(log), now, implicit)
    pairs = [(step.call, step.result) for step in steps]
    latest = next((pair for pair in reversed(pairs) if pair[0] == call), None)
    if latest is None:
        return 0
    if implicit:
        return _unbroken_repeats(pairs, latest, repeats)
    last_new = max(pairs.index(pair) for pair in set(pairs))
    stuck = pairs[last_new:].count(latest) >= repeats or pairs.count(latest) >= repeats + _SPREAD_ALLOWANCE
    return pairs.count(latest) if stuck else 0


def _remembered(steps: list[Step], now: float, implicit: bool) -> Sequence[Step]:
    if implicit:
        return [step for step in steps if step.time > now - IMPLICIT_MEMORY_SECONDS]
    for index in range(len(steps) - 1, -1, -1):
        if now - steps[index].time > IDLE_SECONDS:
            return steps[index + 1 :]
        now = steps[index].time
    return steps


def _unbroken_repeats(pairs: list[tuple[str, str]], latest: tuple[str, str], repeats: int) -> int:
    """Many tasks may share the implicit run, so only an exact cycle with nothing else in it counts there."""
    for length in range(1, _MAX_CYCLE + 1):
        cycle = pairs[-length:]
        if latest in cycle and pairs[-length * repeats :] == cycle * repeats:
            return repeats
    return 0


def refusal(call: Call, history: bytes, fingerprints: Fingerprints, now: float) -> Error | None:
    """Before a call is sent."""
    if count := _repeats(call, history, now):
        return Error(
            Code.LOOP_DETECTED,
            f"{call.tool_name} was not called: it has given the same result {count} times for these arguments.",
            "Use the result you already have, change the arguments, or try another approach.",
        )
    return None


def step(call: Call, fingerprints: Fingerprints, now: float) -> bytes | None:
    """The line that a finished call adds to its run's history, if it says anything of progress."""
    error = call.error
    if call.outcome in _NOT_STEPS or call.replay_of or (error and error.retryable):
        return None
    result = call.result.data if call.result else error.message.encode() if error else b""
    return msgspec.json.encode(Step(now, call.fingerprint, fingerprints.of_bytes(result)))


def review(call: Call, history: bytes, line: bytes, fingerprints: Fingerprints, now: float) -> bytes | None:
    """Adds a warning to a finished call, or makes a repeated refusal a loop. Returns the line to store."""
    if call.error and not call.tries and (count := _repeats(call, history, now)):
        message = f"You have made this same refused call {count} times. {call.error.message}"
        call.error = msgspec.structs.replace(call.error, code=Code.LOOP_DETECTED, message=message)
    elif count := _repeats(call, history + line, now):
        call.notes.append(f"{call.tool_name} has given this result {count} times. The next such call will be refused.")
    return line


def _repeats(call: Call, log: bytes, now: float) -> int:
    loop = call.tool.settings.loop if call.tool else Loop()
    if not isinstance(loop, Loop):
        return 0
    return count_repeats(log, call.fingerprint, now, repeats=loop.repeats, implicit=call.run_id == IMPLICIT_RUN)
