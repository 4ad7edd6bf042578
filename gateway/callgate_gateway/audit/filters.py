"""Which records are wanted. Reading a filter as people type it raises ValueError, with a message for them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from callgate_gateway.audit.records import INPUT_REQUIRED, INTERRUPTED, RUNNING, SUCCESS, CallRecord
from callgate_gateway.core.call import AFTER_EVERY_ID, id_prefix
from callgate_gateway.core.errors import Code
from callgate_registry.models import parse_duration
from callgate_registry.nearest import did_you_mean

_ERRORS = [code.value for code in Code if code is not Code.CONFLICT]
OUTCOMES = (SUCCESS, INPUT_REQUIRED, INTERRUPTED, RUNNING, *_ERRORS)


def check_outcome(outcome: str | None) -> str | None:
    # A misspelt outcome would match nothing, which reads as good news.
    if outcome and outcome not in OUTCOMES:
        raise ValueError(f'"{outcome}" is not an outcome.{did_you_mean(outcome, OUTCOMES)}')
    return outcome


def parse_since(text: str, now: float) -> float:
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    with suppress(ValueError):
        return max(0, now - parse_duration(text))
    raise ValueError(f'"{text}" is neither a duration such as 30m nor a time such as 2024-09-01T12:00')


def texts(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif item is not None:
            yield str(item)


@dataclass(frozen=True)
class Filter:
    agent: str | None = None
    run_id: str | None = None
    tool: str | None = None
    outcome: str | None = None
    since: float | None = None
    before: str | None = None  # A call id, for paging.
    search: str | None = None  # Text in a call's tool or arguments, such as part of a URI, in any case.

    def columns(self) -> dict[str, str]:
        return {name: value for name in ("run_id", "agent", "tool", "outcome") if (value := getattr(self, name))}

    def ids(self) -> tuple[str, str]:
        """Those that match lie between these."""
        return id_prefix(self.since or 0), self.before or AFTER_EVERY_ID

    def finds(self, record: CallRecord) -> bool:
        if not self.search:
            return True
        wanted = self.search.casefold()
        return any(wanted in text.casefold() for text in texts([record.tool, record.arguments]))

    def admits(self, record: CallRecord) -> bool:
        low, high = self.ids()
        return (
            low <= record.call_id < high
            and self.finds(record)
            and all(getattr(record, name) == value for name, value in self.columns().items())
        )
