"""A page of a search with its count, as the console, the command line and the admin API all give it."""

from dataclasses import dataclass, replace
from itertools import islice

from callgate_gateway.audit import search_index
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.index import CatchingUp, current
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord
from callgate_gateway.audit.search_index import SEARCH
from callgate_gateway.audit.search_text import is_cut
from callgate_gateway.core.call import AFTER_EVERY_ID
from callgate_gateway.core.plurals import counted


@dataclass(frozen=True)
class Found:
    calls: list[CallRecord]  # Newest first.
    older: str | None  # The `before` of the next page.
    total: int | None  # Over all pages. None while a log is being indexed for the first time.
    cut: int  # Calls that were passed over, though the text may have been in what was cut from them.
    pruned_before: str | None  # Set if the period reaches back past a prune.

    def coverage(self) -> dict[str, object]:
        return {"total": self.total, "cut": self.cut, "pruned_before": self.pruned_before}


def search(log: AuditReader, where: Filter, limit: int) -> Found:
    """Raises CatchingUp if the calls themselves cannot be found without the index."""
    found = list(islice(log.calls(where, newest_first=True, expected=limit + 1), limit + 1))
    page = found[:limit]
    older = page[-1].call_id if found[limit:] else None
    pruned_before = log.pruned_before(where.since)
    whole = replace(where, before=None)
    low, high = whole.ids()
    # The stretch that the page covers is not scanned again.
    rest = [(low, older)] if older else []
    if where.before:
        rest.append((max(low, _just_under(where.before)), high))
    try:
        total = len(page) + sum(_count(log, whole, *ids) for ids in rest)
    except CatchingUp:
        return Found(page, older, None, 0, pruned_before)
    return Found(page, older, total, count_cut(log, whole), pruned_before)


def count_cut(log: AuditReader, where: Filter) -> int:
    if not where.search:
        return 0
    running = log.unsettled(replace(where, search=None))
    running_ids = [call.call_id for call in running if is_cut(call) and not where.finds(call)]
    db = current(log.source, SEARCH)
    with db.snapshot():
        return search_index.count_cut(db, where) + len(running_ids) - len(search_index.indexed(db, running_ids))


def cut_warning(cut: int) -> str:
    return (
        f"{counted(cut, 'other call was', 'other calls were')} too long to store whole. "
        "The text is not in what was kept, but may have been in what was cut."
    )


def pruned_warning(before: str) -> str:
    return f"Records from before {before} were pruned from the log, so this covers only the rest of the period."


def _count(log: AuditReader, where: Filter, low: str, high: str) -> int:
    # Read first: one that ends meanwhile is then in both, where it is noticed, and not in neither.
    running_ids = [call.call_id for call in log.unsettled(where) if low < call.call_id < high]
    db = current(log.source, SEARCH)
    with db.snapshot():
        return search_index.count(db, where, low, high) + len(running_ids) - len(search_index.indexed(db, running_ids))


def _just_under(call_id: str) -> str:
    """No id lies between the two."""
    return call_id[:-1] + chr(ord(call_id[-1]) - 1) + AFTER_EVERY_ID
