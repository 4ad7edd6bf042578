"""Noticing a run that makes no progress.

Arguments alone say nothing: a coding agent reruns one test after each edit. What counts is the same call getting the
same result with nothing new in between.
"""

from collections.abc import Sequence

import msgspec

from gateway.errors import Code, Error

HISTORY_STEPS = 100
IDLE_SECONDS = 1800
IMPLICIT_MEMORY_SECONDS = 60
_SPREAD_ALLOWANCE = 2  # Repeats that are let pass on top of the setting when new things happen between them.
_MAX_CYCLE = 5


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


def loop_note(tool: str, count: int) -> str:
    return (
        f"{tool} has now given this same result {count} times for these arguments. The next such call will be refused."
    )


def loop_refusal(tool: str, count: int, cause: Error | None) -> Error:
    """`cause` is why the call would have been refused anyway. The agent still needs to hear it."""
    if cause:
        message = f"You have made this same refused call {count} times. {cause.message}"
        return msgspec.structs.replace(cause, code=Code.LOOP_DETECTED, message=message)
    return Error(
        Code.LOOP_DETECTED,
        f"{tool} was not called: it has given the same result {count} times for these arguments.",
        "Use the result you already have, change the arguments, or try another approach.",
    )
