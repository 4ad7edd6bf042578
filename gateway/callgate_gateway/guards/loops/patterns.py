"""Finding the loop, if there is one, that a call would carry on."""

from dataclasses import dataclass

from callgate_gateway.guards.loops.history import Entry, Kind
from callgate_gateway.guards.loops.likeness import are_near


@dataclass(frozen=True, slots=True)
class Loop:
    tries: list[Entry]  # The earlier calls like this one, oldest first.
    turn: list[str]  # The tools of one turn, starting with this call's.
    excess: int  # Tries beyond the number that makes a loop.
    varied: bool = False  # The arguments changed from try to try.


def cycle(steps: list[Entry], call: str, repeats: int) -> Loop | None:
    """The run ends in the same steps, `repeats` times over, with nothing else among them."""
    for length in range(1, len(steps) // repeats + 1):
        start = len(steps) - length
        while start and steps[start - 1].repeats(steps[start - 1 + length]) and not steps[start - 1 + length].is_new:
            start -= 1
        if len(steps) - start >= length * repeats and any(step.call == call for step in steps[-length:]):
            return _repeated(steps[start:], call, repeats)
    return None


def stall(steps: list[Entry], call: str, repeats: int) -> Loop | None:
    """The call has got the same result `repeats` times since the last new step, in whatever company."""
    last_new = next((index for index in reversed(range(len(steps))) if steps[index].is_new), 0)
    return _repeated(steps[last_new:], call, repeats)


def variations(steps: list[Entry], tool: str, sketch: str, limit: int) -> Loop | None:
    """Since the last new success, the tool has failed one way for `limit` different calls much like this one."""
    failures = []
    for step in reversed(steps):
        if step.kind == Kind.NEW_SUCCESS:
            break
        if step.tool == tool:
            failures.append(step)
    tries = [step for step in reversed(failures) if step.sketch and step.result == failures[0].result]
    # Small changes add up, so a try counts if it is near any later one that does.
    near, sketches = [], [sketch]
    for step in reversed(tries):
        if any(are_near(step.sketch, other) for other in sketches):
            near.append(step)
            sketches.append(step.sketch)
    if len({step.call for step in near}) < limit:
        return None
    return Loop(near[::-1], [tool], len(near) - limit, varied=True)


def _repeated(steps: list[Entry], call: str, repeats: int) -> Loop | None:
    made = [index for index, step in enumerate(steps) if step.call == call]
    same = [index for index in made if steps[index].repeats(steps[made[-1]])]
    if len(same) < repeats:
        return None
    turn = [step.tool for step in steps[same[-2] : same[-1]]]
    return Loop([steps[index] for index in same], turn, len(same) - repeats)
