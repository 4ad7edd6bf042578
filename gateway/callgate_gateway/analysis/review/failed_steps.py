"""Why a step of a plan failed: the plan was wrong, it was carried out wrongly, or the world changed under it."""

from hashlib import blake2b
from typing import Any, Literal, NamedTuple

import msgspec

from callgate_gateway.audit.records import SUCCESS, CallRecord
from callgate_gateway.core.call import Purpose
from callgate_gateway.core.errors import Executed, shorten

Fault = Literal["wrong plan", "wrong execution", "changed environment"]

_MAX_KEPT = 1000  # Of reads, and of checks whose steps have not been judged.

_canonical = msgspec.json.Encoder(order="sorted").encode


class Finding(NamedTuple):
    fault: Fault | None  # None if the calls that were read do not tell.
    cause: str
    evidence: str | None = None


class CheckCall(NamedTuple):
    number: int
    call: CallRecord
    differs_from: str | None  # An earlier call that read the same, and got another answer.


class _Write(NamedTuple):
    call_id: str
    departure: str  # From the step's input, if any.


class StepEvidence:
    """Give it a run's calls in order, child calls too."""

    def __init__(self) -> None:
        self.checks: dict[str, CheckCall] = {}
        self._reads: dict[bytes, tuple[str, bytes]] = {}  # Since the last write: each one's name and answer.
        self._work: dict[str, dict[str | None, _Write]] = {}  # By step and tool, the write closest to its input.
        self._read_tools: set[str | None] = set()

    def add(self, name: str, call: CallRecord, steps: list[dict[str, Any]], number: int | None = None) -> None:
        """`steps` are those that it may have been made for. A call of another run has no `number`."""
        if call.effect == "read":
            differs_from = self._read(name, call)
            if number and call.purpose == Purpose.CHECK and len(self.checks) < _MAX_KEPT:
                self.checks[call.call_id] = CheckCall(number, call, differs_from)
        elif is_write(call):
            self._reads.clear()
            for step in steps if call.outcome == SUCCESS else ():
                work, departure = self._work.setdefault(step["id"], {}), _departure(name, call, step.get("input"))
                if not departure or call.tool not in work or work[call.tool].departure:
                    work[call.tool] = _Write(call.call_id, departure)

    def claim(self, step_id: str) -> None:
        """The step has passed, so its writes were not made for another that was open at the time."""
        own = {write.call_id for write in self._work.pop(step_id, {}).values()}
        for name, work in self._work.items():
            self._work[name] = {tool: write for tool, write in work.items() if write.call_id not in own}

    def why_false(self, step: dict[str, Any], check: CheckCall | None) -> Finding:
        if check is None:
            return Finding(None, "failed check")
        if check.differs_from:
            changed = f"The check got another answer than {check.differs_from} did, with no write of this run between."
            return Finding("changed environment", "changed state", changed)
        work = self._work.get(step["id"], {})
        if unused := [name for name in step.get("tools") or () if name not in work.keys() | self._read_tools]:
            return Finding("wrong execution", "step not done", f"No call of {', '.join(unused)} succeeded in it.")
        if departure := next((write.departure for write in work.values() if write.departure), None):
            return Finding("wrong execution", "input not followed", departure)
        return Finding("wrong plan", "goal not reached", "Its tools were called as planned, and that was not enough.")

    def _read(self, name: str, call: CallRecord) -> str | None:
        if call.outcome != SUCCESS or not call.upstream:
            return None
        self._read_tools.add(call.tool)
        if call.arguments_cut:
            return None
        asked, answer = digest(call.tool, call.arguments, call.masks), digest(call.result, call.result_cut)
        earlier, previous = self._reads.pop(asked, (name, answer))
        self._reads[asked] = name, answer
        if len(self._reads) > _MAX_KEPT:
            del self._reads[next(iter(self._reads))]
        return None if previous == answer else earlier


def is_write(call: CallRecord) -> bool:
    """Whether it changed something outside the gateway, or may have."""
    return bool(call.upstream) and call.effect != "read" and call.executed != Executed.NO and not call.replay_of


def digest(*values: object) -> bytes:
    return blake2b(_canonical(values), digest_size=16).digest()


def _departure(call_name: str, call: CallRecord, planned: Any) -> str:
    if not (isinstance(planned, dict) and isinstance(call.arguments, dict)) or call.arguments_cut:
        return ""
    for name, value in planned.items():
        if (sent := call.arguments.get(name, value)) != value:
            given, wanted = (shorten(_canonical(each).decode(), 100) for each in (sent, value))
            return f"{call_name.capitalize()} sent {given} as {name}, where the plan has {wanted}."
    return ""
