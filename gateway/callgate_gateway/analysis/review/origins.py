"""Where the ids in a call came from. It is worked out from the log when someone asks, so calls pay nothing for it."""

import re
from collections.abc import Iterable, Iterator
from heapq import merge
from typing import Any

import msgspec

from callgate_gateway.audit.filters import Filter, texts
from callgate_gateway.audit.lookup import bodies
from callgate_gateway.audit.passages import AROUND_CHARS
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CUT, CallRecord, HeldValue, decode_call, decode_event
from callgate_gateway.audit.run_steps import Outline
from callgate_gateway.core.call import IMPLICIT_RUN, seconds_of
from callgate_gateway.core.origin import Excerpt, Origin
from callgate_gateway.core.run import IMPLICIT_SECONDS
from callgate_gateway.core.secrets import REDACTED

MAX_VALUES = 100
_MAX_VALUE_CHARS = 320
_ID_NAME = re.compile(r"(?:^|[_-])(?i:(?:uu)?ids?)$|[a-z](?:Id|ID)s?$")
_WORD = re.compile(r"[\w.@+-]{4,}")
_HOST = re.compile(r"(?:://(?:[^\s/@]{0,200}@)?|\b(?=www\.))([\w.-]+)")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Trace(msgspec.Struct):
    origins: list[Origin]
    omitted: int  # Ids past MAX_VALUES.


def trace(log: AuditReader, call: CallRecord) -> Trace:
    """The first source of each id in a call, in its run or the run's family."""
    if not (call.agent and call.run_id):
        return Trace([], 0)
    origins: dict[str, Origin] = {}
    held = {each.value.lower(): each for each in Sources(log).of(call.untrusted_targets or (), call.run_id)}
    supplied: list[Origin] = []
    for name, argument in call.arguments.items() if isinstance(call.arguments, dict) else ():
        if name in call.supplied:
            value = argument if isinstance(argument, str) else msgspec.json.encode(argument).decode()
            supplied.append(Origin(value=value, path=f"/{name}", source="set", summary="`set`"))
            continue
        for path, value in _ids(argument, name, f"/{name}"):
            origin = origins.setdefault(value.lower(), held.get(value.lower()) or Origin(value=value))
            origin.path = origin.path or path
    found = list((held | origins).values())
    _search(log, call, [each for each in found[:MAX_VALUES] if not each.call_id])
    return Trace([*found[:MAX_VALUES], *supplied], len(found[MAX_VALUES:]))


class Sources:
    """Describes untrusted targets, whose sources were noted when they were held. It reads each source once."""

    def __init__(self, log: AuditReader, numbers: dict[str, int] | None = None) -> None:
        self._log = log
        self._numbers = dict(numbers or {})
        self._outlines: dict[tuple[str, str], Outline] = {}
        self._calls: dict[str, CallRecord | None] = {}

    def of(self, values: Iterable[HeldValue], run_id: str) -> list[Origin]:
        return [self._describe(held, run_id) for held in values]

    def _describe(self, held: HeldValue, run_id: str) -> Origin:
        origin = Origin(value=held.value, untrusted=True)
        if not held.call_id:
            return origin
        if held.call_id not in self._calls:
            self._calls[held.call_id] = self._log.call(held.call_id)
        if (call := self._calls[held.call_id]) is None:
            return unread(held, "The log does not have that call. It was pruned, or has not been shipped yet.")
        self.credit(origin, call, run_id)
        pattern, text = _pattern(held.value), _answer(call)
        # A host may be held in its plainest form, and so be only part of a word in the text.
        if found := pattern.search(text) or re.search(re.escape(held.value), text, re.IGNORECASE):
            origin.untrusted_text = _excerpt(found)
        if REDACTED in held.value:
            origin.untrusted_text, origin.note = None, "The value is redacted in the log, so its text cannot be found."
        elif not found and call.result_cut:
            origin.note = f"That result had {call.result_cut.bytes:,} bytes, and the log did not keep this part."
        elif not found:
            origin.note = "The log's copy of that result lacks it: it is masked, redacted or spelt differently there."
        return origin

    def credit(self, origin: Origin, call: CallRecord, run_id: str | None) -> None:
        origin.source, origin.call_id, origin.run_id, origin.tool = "step", call.call_id, call.run_id, call.tool
        if call.call_id not in self._numbers:
            if not call.agent or not call.run_id or call.run_id == IMPLICIT_RUN:
                origin.summary = f"call {call.call_id} ({call.tool})"
                return
            if (run := (call.agent, call.run_id)) not in self._outlines:
                self._outlines[run] = Outline(self._log, *run)
            self._numbers[call.call_id] = self._outlines[run].number(call.call_id)
        origin.step = self._numbers[call.call_id]
        origin.summary = f"step {origin.step}{_elsewhere(call.run_id, run_id)} ({call.tool})"


def unread(held: HeldValue, why: str) -> Origin:
    """What can be said of an untrusted target without its source's record."""
    origin = Origin(value=held.value, untrusted=True)
    if held.call_id:
        origin.source, origin.call_id, origin.summary, origin.note = "step", held.call_id, f"call {held.call_id}", why
    return origin


def _search(log: AuditReader, call: CallRecord, origins: list[Origin]) -> None:
    for origin in origins:
        if REDACTED in origin.value:
            origin.note = "The value is redacted in the log, so it cannot be traced."
    wanted = {origin.value.lower(): origin for origin in origins if not origin.note}
    if not wanted:
        return
    goals, patterns = _family(log, call), {value: _pattern(value) for value in wanted}
    # Only the topmost goal is surely the user's. A child's may repeat what a step supplied, so steps come first.
    _credit_goals(dict([next(iter(goals.items()))]), wanted, patterns, call)
    spelt = {value: msgspec.json.encode(value).decode()[1:-1] for value in wanted}
    sources, passed_over = Sources(log), 0
    for body in _earlier(log, call, goals):
        if not wanted:
            break
        folded = body.lower()
        # Few records mention a value at all, and only those are decoded.
        if mentioned := [value for value in wanted if spelt[value] in folded]:
            earlier = decode_call(body)
            if earlier.purpose and not call.purpose:  # The agent was not shown it.
                continue
            answer, asked = _answer(earlier), "\n".join(texts(earlier.arguments))
            for value in mentioned:
                # A result that repeats its own call's argument did not supply it.
                if (found := patterns[value].search(answer)) and not patterns[value].search(asked):
                    origin = wanted.pop(value)
                    sources.credit(origin, earlier, call.run_id)
                    origin.untrusted_text, origin.note = _excerpt(found), _doubt(passed_over)
        if '"result_cut":{' in body and decode_call(body).result_cut:
            passed_over += 1
    _credit_goals(goals, wanted, patterns, call)
    for origin in wanted.values():
        origin.note = _doubt(passed_over)


def _credit_goals(
    goals: dict[str, str], wanted: dict[str, Origin], patterns: dict[str, re.Pattern[str]], call: CallRecord
) -> None:
    for run_id, goal in goals.items():
        for value in [value for value in wanted if patterns[value].search(goal)]:
            origin = wanted.pop(value)
            origin.source, origin.run_id, origin.summary = "goal", run_id, f"the goal{_elsewhere(run_id, call.run_id)}"


def _family(log: AuditReader, call: CallRecord) -> dict[str, str]:
    """The goal of each run of the family that was open by then. The topmost is first."""
    root = call.root or call.run_id or ""
    goals = {root: ""}
    if root == IMPLICIT_RUN:
        return goals
    opening = next(log.events(agent=call.agent, run_id=root), None)
    first = next(log.calls(Filter(call.agent, root)), None)
    ids = [call.call_id, *([opening.event_id] if opening else []), *([first.call_id] if first else [])]
    # A root that has left no record may be older than any of them.
    since = _seconds(min(ids)) if opening or first else None
    where = Filter(call.agent, outcome="run_opened", since=since, before=call.call_id)
    for event in map(decode_event, bodies(log.source, "event", where, newest_first=False)):
        run_id = event.detail["run_id"]
        if run_id == root or event.detail["parent"] in goals:
            goals[run_id] = goals.get(run_id) or event.detail["goal"] or ""
    for run_id in filter(None, (call.parent, call.run_id)):
        goals.setdefault(run_id, "")
    return goals


def _earlier(log: AuditReader, call: CallRecord, runs: Iterable[str]) -> Iterator[str]:
    def of(run_id: str) -> Iterator[str]:
        since = _seconds(call.call_id) - IMPLICIT_SECONDS if run_id == IMPLICIT_RUN else None
        return bodies(log.source, "call", Filter(call.agent, run_id, since=since, before=call.call_id), False)

    return merge(*map(of, runs), key=lambda body: _call_id(body).call_id)


class _Id(msgspec.Struct):
    call_id: str


_call_id = msgspec.json.Decoder(_Id).decode


def _ids(value: Any, name: str, path: str) -> Iterator[tuple[str, str]]:
    """Arguments named as ids, and in any text the addresses, hosts and codes."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _ids(item, key, f"{path}/{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _ids(item, name, f"{path}/{index}")
    elif isinstance(value, str | int) and not isinstance(value, bool) and (text := str(value).partition(CUT)[0]):
        is_word = isinstance(value, str) and " " not in text and "/" not in text
        if len(text) <= _MAX_VALUE_CHARS and (_ID_NAME.search(name) or (is_word and _is_code(text))):
            yield path, text
        elif isinstance(value, str):
            words = (word.strip(".-") for word in _WORD.findall(text))
            found = [*(host.strip(".") for host in _HOST.findall(text)), *filter(_is_code, words)]
            yield from ((path, each) for each in found if 0 < len(each) <= _MAX_VALUE_CHARS)


def _is_code(word: str) -> bool:
    return "@" in word[1:-1] or (len(word) >= 6 and sum(map(str.isdigit, word)) >= 3 and not _DATE.match(word))


def _pattern(value: str) -> re.Pattern[str]:
    """The value as a whole word: 13 is not in 2013, 13.50 or 13:00. JSON inside text spells a new line as \\n."""
    # The value comes first, and what precedes it is checked afterwards, since a search for a literal is far quicker.
    spelt = re.escape(value)
    joined = rf"(?<!\d[.:-]{spelt})" if value.isdigit() else rf"(?<!\w[.+-]{spelt})" if "@" in value else ""
    hour = r"|:\d" if value.isdigit() else ""
    return re.compile(rf"{spelt}(?!\w|[.-]\d|@{hour})(?:(?<=\\[nrt]{spelt})|(?<!\w{spelt})){joined}", re.IGNORECASE)


def _answer(call: CallRecord) -> str:
    """All that the tool said, in reading order."""

    def lines(value: Any, name: str = "") -> Iterator[str]:
        if isinstance(value, dict):
            for key, item in value.items():
                if isinstance(item, dict):
                    yield f"{key}:"  # It may be an id itself.
                yield from lines(item, f"{key}: ")
        elif isinstance(value, list):
            for item in value:
                yield from lines(item, name)
                name = ""
        elif value is not None:
            yield f"{name}{value}"

    return "\n".join([*lines(call.result), *lines((call.error or {}).get("detail")), *call.passages])


def _excerpt(found: re.Match[str]) -> Excerpt:
    text, start, end = found.string, found.start() - AROUND_CHARS, found.end() + AROUND_CHARS
    before, after = text[max(0, start) : found.start()], text[found.end() : end]
    return Excerpt("…" * (start > 0) + before, found[0], after + "…" * (end < len(text)))


def _doubt(cut: int) -> str | None:
    results = "1 earlier result is" if cut == 1 else f"{cut:,} earlier results are"
    return f"{results} stored cut, and may have held it." if cut else None


def _elsewhere(run_id: str | None, own: str | None) -> str:
    return "" if run_id == own else f" of run {run_id}"


def _seconds(record_id: str) -> float:
    return seconds_of(record_id) - 0.001
