"""Reading the filters that people type. Each raises ValueError with a message for them."""

from contextlib import suppress
from datetime import UTC, datetime

from gateway.audit.records import INPUT_REQUIRED, INTERRUPTED, RUNNING, SUCCESS
from gateway.errors import Code
from tool_registry.models import parse_duration
from tool_registry.nearest import did_you_mean

OUTCOMES = (
    SUCCESS,
    INPUT_REQUIRED,
    INTERRUPTED,
    RUNNING,
    *(code.value for code in Code if code not in (Code.NOT_FOUND, Code.CONFLICT)),
)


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
