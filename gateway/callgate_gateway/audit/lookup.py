"""Finding the records that match a filter, at a cost that does not grow with the log."""

import heapq
from collections.abc import Iterator
from itertools import chain, islice

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.sources import Source
from callgate_gateway.core.call import IMPLICIT_RUN

PAGE_ROWS = 200
_FIRST_ROWS = 8  # Most readers want only a few.
_MERGED_ROWS = 2000  # Held at once, over all the facets that are being merged.

_CALLS = "FROM records WHERE kind = 'call'"
# Each step is one seek, from a facet to the next.
_FACETS = f"""
WITH RECURSIVE facets (name) AS (
    SELECT (SELECT facet {_CALLS} AND facet >= ? ORDER BY 1 LIMIT 1)
    UNION ALL
    SELECT (SELECT facet {_CALLS} AND facet > name ORDER BY 1 LIMIT 1) FROM facets WHERE name < ?
)
SELECT name, (SELECT id {_CALLS} AND facet = name AND id > ? AND id < ? ORDER BY id {{order}} LIMIT 1) FROM facets
"""

Found = tuple[str, str | None]  # An id and its body. With no body, it only says where a facet's records begin.


def bodies(source: Source, kind: str, where: Filter, newest_first: bool) -> Iterator[str]:
    columns = where.columns()
    if kind == "call" and (columns or where.outcome) and (where.run_id or IMPLICIT_RUN) == IMPLICIT_RUN:
        found = _merge_facets(source, where, newest_first)
    else:
        found = _walk(source, kind, columns, where, newest_first, PAGE_ROWS)
    return (body for _, body in found if body is not None)


def _merge_facets(source: Source, where: Filter, newest_first: bool) -> Iterator[Found]:
    names = (f"{where.agent}\t", f"{where.agent}\n") if where.agent else ("", "\U0010ffff")
    facets = source.query(_FACETS.replace("{order}", _order(newest_first)), *names, *where.ids())
    facets = [(name, first) for name, first in facets if first and _may_match(name, where)]
    rows = max(4, min(PAGE_ROWS, _MERGED_ROWS // max(1, len(facets))))
    # A facet is not read until the merge has come to its first id.
    walks = (
        chain([(first, None)], _walk(source, "call", {"facet": name, **where.columns()}, where, newest_first, rows))
        for name, first in facets
    )
    return heapq.merge(*walks, key=lambda found: found[0], reverse=newest_first)


def _may_match(facet: str, where: Filter) -> bool:
    agent, run_id, tool, outcome = facet.rsplit("\t", 3)
    given = {"agent": agent, "run_id": run_id, "tool": tool or where.tool, "outcome": outcome}
    if outcome not in where.choices().get("outcome", (outcome,)):
        return False
    return all(given[name] == value for name, value in where.columns().items())


def _walk(
    source: Source, kind: str, columns: dict[str, str], where: Filter, newest_first: bool, most_rows: int
) -> Iterator[Found]:
    # Making an expression of every column but the first keeps the planner on that one's index.
    names = [*islice(columns, 1), *(f"{name} || ''" for name in islice(columns, 1, None))]
    query = (
        f"SELECT id, body FROM records WHERE kind = '{kind}' {''.join(f'AND {name} = ? ' for name in names)}"
        f"AND id > ? AND id < ? ORDER BY id {_order(newest_first)} LIMIT ?"
    )
    (low, high), rows = where.ids(), min(_FIRST_ROWS, most_rows)
    while page := source.query(query, *columns.values(), low, high, rows):
        yield from page
        if len(page) < rows:
            return
        low, high = (low, page[-1][0]) if newest_first else (page[-1][0], high)
        rows = min(2 * rows, most_rows)


def _order(newest_first: bool) -> str:
    return "DESC" if newest_first else "ASC"
