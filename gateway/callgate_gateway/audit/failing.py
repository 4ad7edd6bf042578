"""Tools that are failing now: a call has failed, and none that began after it has succeeded."""

import msgspec

from callgate_gateway.audit.causes import cause_of
from callgate_gateway.audit.filters import OUTCOME_GROUPS
from callgate_gateway.audit.periods import began, prefix
from callgate_gateway.audit.records import SUCCESS, decode_call
from callgate_gateway.audit.rollups import DAY, WIDTHS
from callgate_gateway.audit.sources import Source
from callgate_gateway.core.clock import timestamp

_FAILED = "({})".format(", ".join(f"'{outcome}'" for outcome in OUTCOME_GROUPS["failed"]))
_LATEST = f"""
SELECT tool, coalesce(max(latest) FILTER (WHERE outcome = '{SUCCESS}'), ''),
    max(latest) FILTER (WHERE outcome IN {_FAILED})
FROM call_counts WHERE width = {DAY} GROUP BY tool
"""
_FIRST_ROLLUP = f"""
SELECT start FROM call_counts WHERE width = ? AND start >= ? AND tool = ? AND outcome IN {_FAILED} AND latest > ?
ORDER BY start LIMIT 1
"""
_FIRST_CALL = f"""
SELECT id FROM records WHERE kind = 'call' AND id > ? AND tool = ? AND outcome IN {_FAILED} ORDER BY id LIMIT 1
"""


class Failing(msgspec.Struct):
    tool: str
    since: str  # When the first call to fail began.
    last_success: str | None  # None if the log has none.
    call_id: str  # Of the latest failure, as are the next three.
    outcome: str
    cause: str  # As a run's diagnosis names it.
    message: str | None


def latest_calls(db: Source) -> dict[str, tuple[str, str]]:
    """For each tool that is failing, the ids of its latest success (or "") and of its latest failure."""
    return {tool: (success, failure) for tool, success, failure in db.bulk(_LATEST) if (failure or "") > success}


def describe(db: Source, tool: str, success: str, failure: str) -> Failing | None:
    """None if its failures have been pruned."""
    start = began(success) if success else 0
    for width in reversed(WIDTHS):  # Narrows it down to a minute.
        rollup = db.query(_FIRST_ROLLUP, width, start // width * width, tool, success)
        start = max(start, rollup[0][0]) if rollup else began(failure)
    first = db.query(_FIRST_CALL, max(success, prefix(start)), tool)
    latest = db.query("SELECT body FROM records WHERE kind = 'call' AND id = ?", failure)
    if not (first and latest):
        return None
    call, since = decode_call(latest[0][0]), timestamp(began(first[0][0]) / 1000)
    last_success = timestamp(began(success) / 1000) if success else None
    message = (call.error or {}).get("message")
    return Failing(tool, since, last_success, failure, call.outcome, cause_of(call)[1], message)
