"""One narrow row for each call, with its folded text, which the database scans to search and to count.

A trigram index costs a call more than it may, needs an extension on PostgreSQL, and helps neither short nor common
text. A scan costs the same for every text, and runs without the GIL.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.index import CALLS_IN_SPAN, Index, Span, portable
from callgate_gateway.audit.records import CallRecord, decode_call
from callgate_gateway.audit.search_text import Searched, fold, is_cut, searched_text
from callgate_gateway.audit.sources import Source

_SCHEMA = """
CREATE TABLE searched_calls (
    id TEXT PRIMARY KEY, cut SMALLINT NOT NULL, retried SMALLINT NOT NULL,
    agent TEXT, run_id TEXT, tool TEXT, outcome TEXT, effect TEXT, rule TEXT, allowed_by TEXT, folded TEXT NOT NULL
);
CREATE INDEX searched_calls_cut ON searched_calls (id) WHERE cut = 1
"""
_UNCOMPRESSED = "ALTER TABLE searched_calls SET (toast_tuple_target = 8160)"
_MOST_ROWS = 500
_COMMONEST_FIRST = " etaoinsr0123456789dclhum-_.fpbgwyvkxjqz"
_ANCHOR_CHARS = 3


def _add(db: Source, span: Span) -> None:
    db.insert("searched_calls", _rows(span.calls(db, Searched)), "ON CONFLICT DO NOTHING")


def _rows(calls: Iterable[CallRecord | Searched]) -> list[tuple[Any, ...]]:
    rows = []
    for call in calls:
        names = call.agent, call.run_id, call.tool, call.outcome, call.effect, call.rule, call.allowed_by
        cut = is_cut(call)
        rows.append((call.call_id, int(cut), int(call.attempts > 1), *names, searched_text(call, cut=cut)))
    return rows


def _remove(db: Source, span: Span) -> None:
    db.query(f"DELETE FROM searched_calls WHERE id IN (SELECT id FROM records WHERE {CALLS_IN_SPAN})", *span)


SEARCH = Index(
    name="search",
    version=1,
    tables=("searched_calls",),
    schema={"sqlite": _SCHEMA, "postgres": f"{portable(_SCHEMA)['postgres']}; {_UNCOMPRESSED}"},
    add=_add,
    remove=_remove,
)


def matching(db: Source, where: Filter, newest_first: bool, rows: int) -> Iterator[CallRecord]:
    """The calls that have ended. It scans no further than the first `rows` of them until more are asked for."""
    condition, values = _condition(db, where)
    query = f"SELECT id FROM searched_calls WHERE {condition} ORDER BY id {'DESC' if newest_first else 'ASC'} LIMIT ?"
    low, high = where.ids()
    while ids := sorted((each for (each,) in db.bulk(query, low, high, *values, rows)), reverse=newest_first):
        bodies = dict(db.bulk(f"SELECT id, body FROM records WHERE kind = 'call' AND id IN ({_marks(ids)})", *ids))
        yield from (decode_call(bodies[each]) for each in ids if each in bodies)  # A prune may have come between.
        if len(ids) < rows:
            return
        low, high = (low, ids[-1]) if newest_first else (ids[-1], high)
        rows = min(2 * rows, _MOST_ROWS)


def count(db: Source, where: Filter, low: str, high: str) -> int:
    condition, values = _condition(db, where)
    return int(db.query(f"SELECT count(*) FROM searched_calls WHERE {condition}", low, high, *values)[0][0])


def count_cut(db: Source, where: Filter) -> int:
    """The calls that pass every other filter, and that could hold the text only in a part that was not stored."""
    condition, values = _condition(db, where, has_text=False)
    query = f"SELECT count(*) FROM searched_calls WHERE cut = 1 AND {condition}"
    return int(db.query(query, *where.ids(), *values)[0][0])


def indexed(db: Source, ids: list[str]) -> set[str]:
    return (
        {each for (each,) in db.bulk(f"SELECT id FROM searched_calls WHERE id IN ({_marks(ids)})", *ids)}
        if ids
        else set()
    )


def misread(db: Source, span: Span) -> list[str]:
    """The ids of the span's calls that the index leaves out, or holds otherwise than their records do."""
    query = f"SELECT * FROM searched_calls WHERE id IN (SELECT id FROM records WHERE {CALLS_IN_SPAN})"
    held = set(map(tuple, db.query(query, *span)))
    differing = (row[0] for row in _rows(span.calls(db, Searched)) if row not in held)
    # Should a restored replica settle a call a second time, the index holds whichever record came first.
    every = "SELECT body FROM records WHERE kind = 'call' AND id = ?"
    return [each for each in differing if held.isdisjoint(_rows(decode_call(b) for (b,) in db.query(every, each)))]


def _condition(db: Source, where: Filter, *, has_text: bool = True) -> tuple[str, list[Any]]:
    """Its values come after the two ids between which it looks."""
    allowed = {name: (value,) for name, value in where.columns().items()} | where.choices()
    terms: list[tuple[str, tuple[str, ...]]] = [(f"{name} IN ({_marks(of)})", of) for name, of in allowed.items()]
    if where.rule:
        terms.append(("? IN (rule, allowed_by)", (where.rule,)))
    if where.retried:
        terms.append(("retried = 1", ()))
    if any("\0" in value for _, values in terms for value in values):  # No name has one, and PostgreSQL takes none.
        return "id > ? AND id < ? AND false", []
    if where.search:
        holds, values = _holds(db, fold(where.search))
        terms.append((holds if has_text else f"NOT ({holds})", values))
    condition = " AND ".join(["id > ? AND id < ?", *(term for term, _ in terms)])
    return condition, [value for _, values in terms for value in values]


def _holds(db: Source, text: str) -> tuple[str, tuple[str, ...]]:
    if db.dialect == "postgres":
        return "strpos(folded, ?) > 0", (text,)
    # GLOB leaps to each occurrence of its first character, so from the text's rarest it rules out most rows in half
    # the time that instr takes.
    start = max(range(max(1, len(text) - _ANCHOR_CHARS + 1)), key=lambda at: _rarity(text[at]))
    pattern = re.sub(r"[*?[]", r"[\g<0>]", text[start:])
    return "folded GLOB ? AND instr(folded, ?) > 0", (f"*{pattern}*", text)


def _rarity(char: str) -> int:
    if not char.isascii() or char in "*?[":  # GLOB does not leap to these.
        return -1
    return _COMMONEST_FIRST.index(char) if char in _COMMONEST_FIRST else len(_COMMONEST_FIRST)


def _marks(values: list[str] | tuple[str, ...]) -> str:
    return ", ".join("?" * len(values))
