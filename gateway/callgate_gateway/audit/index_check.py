"""Whether the search index still says what the records say. The hash chain does not cover it."""

from collections.abc import Iterator

from callgate_gateway.audit.index import SPAN_ROWS, held_span
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.search_index import SEARCH, misread
from callgate_gateway.audit.sources import Source
from callgate_gateway.audit.verification import recorded_starts
from callgate_gateway.core.plurals import counted


def index_problems(log: AuditReader) -> list[str]:
    if not log.source.has_index(SEARCH.name):
        return []
    db, starts = log.source.with_index(SEARCH.name), recorded_starts(log)
    wrong = [
        call_id
        for chain in log.chains()
        for call_id in _misread(db, chain.chain, starts[chain.chain].seq if chain.chain in starts else 0)
    ]
    if not wrong:
        return []
    remedy = "DELETE FROM callgate.index_versions" if db.dialect == "postgres" else "delete index-*.db"
    calls = counted(len(wrong), "call")
    return [f"The search index hides or misstates {calls}, such as {wrong[0]}. To have it made again: {remedy}."]


def _misread(db: Source, chain: str, after: int) -> Iterator[str]:
    """From where the log says that the chain starts, since the index's own word for that could be edited too."""
    while True:
        with db.snapshot():
            if not (held := held_span(db, SEARCH, chain)) or after >= held.through:
                return
            span = held._replace(after=after, through=min(after + SPAN_ROWS, held.through))
            wrong = misread(db, span)
        yield from wrong
        after = span.through
