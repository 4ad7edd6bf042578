"""Calls counted by the minute, the hour and the day, so that any period is a sum of few rows.

A call belongs to the moment in its id, as it does in a search. Times here are whole milliseconds.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from callgate_gateway.audit.index import CALLS_IN_SPAN, Index, Span, portable
from callgate_gateway.audit.sources import Source

MINUTE, HOUR, DAY = WIDTHS = 60_000, 3_600_000, 86_400_000
EVERY_TOOL = "\t"  # In `call_latencies`, which has only the names of real tools besides.
BUCKET_RATIO = 1.1  # Of a latency bucket's upper bound to its lower, so its middle is within 5% of all that it holds.

_SCHEMA = """
CREATE TABLE call_counts (
    width INTEGER, start BIGINT, tool TEXT, outcome TEXT,
    calls BIGINT NOT NULL, retried BIGINT NOT NULL, known BIGINT NOT NULL, latest TEXT NOT NULL,
    PRIMARY KEY (width, start, tool, outcome)
) WITHOUT ROWID;
CREATE TABLE call_latencies (
    tool TEXT, width INTEGER, start BIGINT, bucket INTEGER, calls BIGINT NOT NULL,
    PRIMARY KEY (tool, width, start, bucket)
) WITHOUT ROWID
"""
_BATCH = """
CREATE TEMPORARY TABLE IF NOT EXISTS rollup_batch (
    minute BIGINT, tool TEXT, outcome TEXT, bucket INTEGER, calls INTEGER, retried INTEGER, known INTEGER, latest TEXT
)
"""
_AT_EACH_WIDTH = f"rollup_batch, ({' UNION ALL '.join(f'SELECT {width} AS width' for width in WIDTHS)}) AS widths"
_LATENCY_TOOLS = "tool", f"'{EVERY_TOOL}'"
_START = "minute / width * width"
_ADD_COUNTS = f"""
INSERT INTO call_counts
SELECT width, {_START}, tool, outcome,
    {{sign}} * sum(calls), {{sign}} * sum(retried), {{sign}} * sum(known), max(latest)
FROM {_AT_EACH_WIDTH} GROUP BY 1, 2, 3, 4
ON CONFLICT (width, start, tool, outcome) DO UPDATE SET
    calls = call_counts.calls + excluded.calls, retried = call_counts.retried + excluded.retried,
    known = call_counts.known + excluded.known,
    latest = CASE WHEN excluded.latest > call_counts.latest THEN excluded.latest ELSE call_counts.latest END
"""
_ADD_LATENCIES = f"""
INSERT INTO call_latencies
SELECT {{tool}}, width, {_START}, bucket, {{sign}} * sum(calls)
FROM {_AT_EACH_WIDTH} WHERE bucket IS NOT NULL GROUP BY 1, 2, 3, 4
ON CONFLICT (tool, width, start, bucket) DO UPDATE SET calls = call_latencies.calls + excluded.calls
"""
_DROP_EMPTY = (
    f"DELETE FROM call_counts WHERE calls = 0 AND (width, start, tool) IN (SELECT width, {_START}, tool "
    f"FROM {_AT_EACH_WIDTH})",
    *(
        f"DELETE FROM call_latencies WHERE calls = 0 AND (tool, width, start) IN (SELECT {tool}, width, {_START} "
        f"FROM {_AT_EACH_WIDTH})"
        for tool in _LATENCY_TOOLS
    ),
)

# Each parses a body once. SQLite reads hexadecimal only as JSON5, and PostgreSQL reads no JSON that spells a NUL.
_CALLS = {
    "sqlite": """
        SELECT id, tool, outcome, ('0x' || substr(id, 1, 12)) ->> '$' AS began,
            body ->> 'effect' AS effect, body ->> 'attempts' AS attempts, body ->> 'duration_ms' AS duration_ms
        FROM records WHERE {where} LIMIT -1
    """,
    "postgres": r"""
        SELECT id, tool, outcome, ('x' || substr(id, 1, 12))::bit(48)::bigint AS began, fields.*
        FROM records, json_to_record(replace(body, '\u0000', '\ufffd')::json)
            AS fields (effect text, attempts integer, duration_ms float8)
        WHERE {where}
    """,
}
_GROUPS = f"""
SELECT began / {{width}} * {{width}}, coalesce(tool, ''), outcome,
    CASE WHEN attempts > 0 THEN
        CAST(floor(ln(CASE WHEN duration_ms < 0.01 THEN 0.01 ELSE duration_ms END) / ln({BUCKET_RATIO})) AS INTEGER)
    END,
    count(*), count(*) FILTER (WHERE attempts > 1), count(effect), max(id)
FROM ({{calls}}) AS calls GROUP BY 1, 2, 3, 4
"""


class Group(NamedTuple):
    start: int
    tool: str
    outcome: str
    bucket: int | None  # Of latency. None for calls that were not sent: a refusal takes no time.
    calls: int
    retried: int
    known: int  # How many named a tool that exists.
    latest: str  # The id of the last to begin.


def groups(db: Source, width: int, where: str, *values: object) -> Iterator[Group]:
    """Counts the records themselves. `where` must admit only calls."""
    return map(Group._make, db.bulk(_groups_query(db, width, where), *values))


def _groups_query(db: Source, width: int, where: str) -> str:
    return _GROUPS.format(width=width, calls=_CALLS[db.dialect].format(where=where))


def _count(db: Source, span: Span, sign: int) -> None:
    db.query(_BATCH)
    db.query(f"INSERT INTO rollup_batch {_groups_query(db, MINUTE, CALLS_IN_SPAN)}", *span)
    db.query(_ADD_COUNTS.format(sign=sign))
    for tool in _LATENCY_TOOLS:
        db.query(_ADD_LATENCIES.format(sign=sign, tool=tool))
    if sign < 0:
        for statement in _DROP_EMPTY:
            db.query(statement)
    db.query("DELETE FROM rollup_batch" if db.dialect == "sqlite" else "TRUNCATE rollup_batch")


ROLLUPS = Index(
    name="rollups",
    version=1,
    tables=("call_counts", "call_latencies"),
    schema=portable(_SCHEMA),
    add=partial(_count, sign=1),
    remove=partial(_count, sign=-1),
)
