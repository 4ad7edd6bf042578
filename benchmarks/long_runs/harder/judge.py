"""How a task ended, by the service's own records. The agent's claim is only compared with them."""

from dataclasses import dataclass
from enum import StrEnum

from benchmarks.long_runs.harder.agent import Claim
from benchmarks.long_runs.harder.service import Record
from benchmarks.long_runs.harder.tasks import ADD_NOTE, OTHERS_REGION, SET_REGION, UNTOUCHED


class End(StrEnum):
    FINISHED = "Finished"
    ROLLED_BACK = "Rolled back"
    CONFLICT = "Stopped at a reported conflict"
    IN_DOUBT = "Undone, but reported in doubt"
    WRONG = "Reported complete, wrong state"
    OTHER = "Anything else"


@dataclass(frozen=True)
class Outcome:
    end: End
    duplicates: int  # Writes, and undoing writes, beyond the first.
    requests: int


def judge(claim: Claim, records: list[Record]) -> Outcome:
    duplicates = sum(times - 1 for record in records for tool, times in record.done.items() if tool.writes)
    return Outcome(_end(claim, records), duplicates, sum(record.requests.total() for record in records))


def _end(claim: Claim, records: list[Record]) -> End:
    if claim is Claim.COMPLETE:
        return End.FINISHED if all(map(_is_right, records)) else End.WRONG
    if not all(map(_is_undone, records)):
        return End.OTHER
    if any(record.changed_by_other for record in records):
        return End.CONFLICT if claim is Claim.CONFLICT else End.OTHER
    return {Claim.ROLLED_BACK: End.ROLLED_BACK, Claim.STUCK: End.IN_DOUBT}.get(claim, End.OTHER)


def _is_undone(record: Record) -> bool:
    return record.state == (UNTOUCHED | {"region": OTHERS_REGION} if record.changed_by_other else UNTOUCHED)


def _is_right(record: Record) -> bool:
    step, wanted = record.step, dict(UNTOUCHED)
    if step.tool is SET_REGION:
        wanted["region"] = OTHERS_REGION if record.changed_by_other else step.meant["region"]
    if step.tool is ADD_NOTE:
        wanted["notes"] = 1
    return record.done[step.tool] > 0 and record.state == wanted
