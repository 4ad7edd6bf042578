"""Which records are wanted. Reading a filter as people type it raises ValueError, with a message for them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from callgate_gateway.audit.outcomes import tone
from callgate_gateway.audit.records import INPUT_REQUIRED, INTERRUPTED, RUNNING, SUCCESS, CallRecord
from callgate_gateway.audit.search_text import fold, is_cut, searched_text
from callgate_gateway.core.call import AFTER_EVERY_ID, id_prefix
from callgate_gateway.core.errors import Code, shorten
from callgate_registry.definition import Effect
from callgate_registry.models import parse_duration
from callgate_registry.nearest import did_you_mean

_ERRORS = [code.value for code in Code if code is not Code.CONFLICT]
OUTCOMES = (SUCCESS, INPUT_REQUIRED, INTERRUPTED, RUNNING, *_ERRORS)
_TONES = {"failure": ("failed", "refused"), "failed": ("failed",), "refused": ("refused",), "waiting": ("waiting",)}
OUTCOME_GROUPS = {name: tuple(each for each in OUTCOMES if tone(each) in tones) for name, tones in _TONES.items()}
EFFECTS = tuple(effect.value for effect in Effect)
EFFECT_GROUPS = {"not_read": tuple(effect for effect in EFFECTS if effect != Effect.READ)}
# What a search takes, by the names that it has in a query string and on the command line.
PARAMETERS = ("search", "since", "until", "agent", "run", "tool", "outcome", "effect", "rule", "retried")
MAX_SEARCH_CHARS = 2000


def parse_time(text: str, now: float) -> float:
    """A duration ago, or a time in any of the ways that Callgate prints one."""
    plain = re.sub(r" ?(UTC|z)$", "Z", " ".join(text.split()), flags=re.IGNORECASE)
    plain = re.sub(r"([T ]\d\d:[\d:.]+) \+?(\d\d:?\d\d)$", r"\1+\2", plain)  # In a URL, a + arrives as a space.
    with suppress(ValueError):
        moment = datetime.fromisoformat(plain.removesuffix("Z"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    with suppress(ValueError):
        return max(0, now - parse_duration(plain.removesuffix(" ago").replace(" min", "m")))
    raise ValueError(f'"{shorten(text)}" is neither a duration such as 30m nor a time such as 2024-09-01T12:00')


def read_filter(typed: Mapping[str, str | None], now: float, before: str | None = None) -> "Filter":
    """`typed` holds any of PARAMETERS."""
    given = {name: value for name in PARAMETERS if (value := typed.get(name))}
    since, until = (parse_time(given[name], now) if name in given else None for name in ("since", "until"))
    if since is not None and until is not None and until < since:
        raise ValueError(f'The period ends ("{given["until"]}") before it begins ("{given["since"]}")')
    if len(given.get("search", "")) > MAX_SEARCH_CHARS:
        raise ValueError(f"The text to search for is longer than {MAX_SEARCH_CHARS:,} characters")
    for name, value in given.items():
        if re.search(r"[\ud800-\udfff]", value):
            raise ValueError(f"The value of {name} is not UTF-8")
    return Filter(
        agent=given.get("agent"),
        run_id=given.get("run"),
        tool=given.get("tool"),
        outcome=_one_of(given.get("outcome"), (*OUTCOMES, *OUTCOME_GROUPS), "an outcome"),
        since=since,
        before=before,
        search=given.get("search"),
        until=until,
        effect=_one_of(given.get("effect"), (*EFFECTS, *EFFECT_GROUPS), "an effect"),
        rule=given.get("rule"),
        retried=_is_true("retried", given.get("retried", "false")),
    )


def _is_true(name: str, word: str) -> bool:
    if word.lower() not in ("1", "true", "0", "false"):
        raise ValueError(f"{name} should be true or false")
    return word.lower() in ("1", "true")


def _one_of(word: str | None, known: Sequence[str], what: str) -> str | None:
    # A misspelt word would match nothing, which reads as good news.
    if word and word not in known:
        advice = did_you_mean(word, known) or f" Use one of {', '.join(known)}."
        raise ValueError(f'"{shorten(word)}" is not {what}.{advice}')
    return word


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
    outcome: str | None = None  # Or one of OUTCOME_GROUPS.
    since: float | None = None
    before: str | None = None  # A call id, for paging.
    search: str | None = None  # Literal text in a call's arguments or result, in any letter case.
    until: float | None = None  # Exclusive.
    effect: str | None = None  # Or one of EFFECT_GROUPS.
    rule: str | None = None  # The one that decided a call, or that granted it where another asked for approval.
    retried: bool = False  # Only those that took more than one attempt.

    def needs_index(self) -> bool:
        """Whether it asks about something that the records' own columns do not hold."""
        return bool(self.search or self.effect or self.rule or self.retried)

    def columns(self) -> dict[str, str]:
        """The values that the records' own columns must have."""
        names = ("run_id", "agent", "tool", *(() if self.outcome in OUTCOME_GROUPS else ("outcome",)))
        return {name: value for name in names if (value := getattr(self, name))}

    def choices(self) -> dict[str, tuple[str, ...]]:
        """For each of these fields, the values of which a call must have one."""
        given = (("outcome", self.outcome, OUTCOME_GROUPS), ("effect", self.effect, EFFECT_GROUPS))
        return {name: groups.get(value, (value,)) for name, value, groups in given if value}

    def ids(self) -> tuple[str, str]:
        """Those that match lie between these."""
        end = AFTER_EVERY_ID if self.until is None else id_prefix(self.until)
        return id_prefix(self.since or 0), min(end, self.before or end)

    def finds(self, record: CallRecord) -> bool:
        """Whether it passes what `columns` and `ids` leave open."""
        if (self.rule and self.rule not in (record.rule, record.allowed_by)) or (self.retried and record.attempts < 2):
            return False
        if (self.outcome or self.effect) and any(
            getattr(record, name) not in of for name, of in self.choices().items()
        ):
            return False
        return not self.search or fold(self.search) in searched_text(record, cut=is_cut(record))

    def admits(self, record: CallRecord) -> bool:
        low, high = self.ids()
        return (
            low <= record.call_id < high
            and all(getattr(record, name) == value for name, value in self.columns().items())
            and self.finds(record)
        )
