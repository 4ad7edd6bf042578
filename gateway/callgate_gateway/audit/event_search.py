"""Finding events: who did what, and what each version of the files changed."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated

import msgspec

from callgate_gateway.audit.filters import parse_time, texts
from callgate_gateway.audit.lookup import PAGE_ROWS
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import EventRecord, decode_event
from callgate_gateway.core.call import AFTER_EVERY_ID, id_prefix
from callgate_registry.nearest import did_you_mean

TOPICS = {
    "approvals": ("approval_requested", "approve", "reject"),
    "halts": ("halt", "resume"),
    "files": ("reloaded", "started_changed", "reload_failed", "policy_loosened", "access_revoked"),
    "tools": ("accept_tool", "circuit_opened"),
    "access": ("sign_in", "sign_out", "refused", "connect", "revoke_token"),
    "interventions": ("run_paused", "resume_run", "clear_run", "rollback_started", "rollback_ended"),
}
_WHEN = msgspec.Meta(description="A duration ago, such as 30m, or an ISO time.")


class EventQuery(msgspec.Struct, forbid_unknown_fields=True):
    operator: str | None = None
    topic: Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(TOPICS)})] | None = None
    search: Annotated[str, msgspec.Meta(description="Text in the action or its details, in any case.")] | None = None
    since: Annotated[str, _WHEN] | None = None
    until: Annotated[str, _WHEN] | None = None
    cursor: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{1,64}$")] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100


class EventPage(msgspec.Struct):
    events: list[EventRecord]  # Newest first.
    next_cursor: str | None


class EventSearch:
    def __init__(self, query: EventQuery, now: float) -> None:
        """Raises ValueError, with a message for the person who typed the query."""
        if query.topic and query.topic not in TOPICS:
            raise ValueError(f'"{query.topic}" is not a topic.{did_you_mean(query.topic, TOPICS)}')
        self._query = query
        self._low = id_prefix(max(0, parse_time(query.since, now)) if query.since else 0)
        until = id_prefix(max(0, parse_time(query.until, now))) if query.until else AFTER_EVERY_ID
        if until < self._low:
            raise ValueError("The period ends before it begins.")
        self._high = min(until, query.cursor or AFTER_EVERY_ID)

    def page(self, log: AuditReader) -> EventPage:
        limit = self._query.limit
        found = list(islice(filter(self._matches, self._candidates(log)), limit + 1))
        return EventPage(found[:limit], found[limit - 1].event_id if found[limit:] else None)

    def _matches(self, event: EventRecord) -> bool:
        if self._query.operator and self._query.operator != event.operator:
            return False
        wanted = (self._query.search or "").casefold()
        return any(wanted in text.casefold() for text in texts([event.detail, event.operator, event.action]))

    def _candidates(self, log: AuditReader) -> Iterator[EventRecord]:
        conditions, values = "", list(TOPICS.get(self._query.topic or "", ()))
        if values:
            conditions += f"AND outcome IN ({', '.join('?' * len(values))}) "
        if self._query.operator:  # Most events are agents' own, and need not be decoded.
            conditions += "AND replace(body, ?, '') = body "
            values.append('"operator":null,"action"')
        query = (
            f"SELECT id, body FROM records WHERE kind = 'event' {conditions}AND id > ? AND id < ? "
            f"ORDER BY id DESC LIMIT {PAGE_ROWS}"
        )
        high = self._high
        while rows := log.source.query(query, *values, self._low, high):
            yield from (decode_event(body) for _, body in rows)
            high = rows[-1][0]
