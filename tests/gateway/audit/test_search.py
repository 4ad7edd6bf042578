# ruff: noqa: RUF001
import random
from contextlib import closing
from dataclasses import replace

import msgspec
import pytest

from callgate_gateway.audit.csv_export import csv_lines
from callgate_gateway.audit.filters import Filter, parse_time, read_filter
from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord, Whole
from callgate_gateway.audit.search import search
from callgate_gateway.audit.shipping import ship
from callgate_gateway.audit.sources import database_class
from callgate_gateway.core.call import new_id
from callgate_gateway.core.clock import timestamp

PIECES = [*"aAbBnN %_\\\"'*?[]^-:,{\n\0éÉЖжΣσς漢ب😀", "ß", "SS", "zq", "\\u0000"]
NOON = 1_725_192_000


def record(now, **fields):
    fixed = {"kind": "call", "agent": "a", "run_id": "r", "tool": "t", "arguments": {}, "outcome": "success"}
    when = {"call_id": new_id(now), "time": timestamp(now)}
    return CallRecord(executed="no", door="http", version="", **when, **fixed | fields)


@pytest.fixture(params=["sqlite", "postgres"])
def log_of(request, tmp_path):
    async def log_of(records):
        log, url = AuditLog(tmp_path), None
        for each in records:
            await log.end(each)
        await log.close()
        if request.param == "postgres":
            postgres = request.getfixturevalue("postgres")
            with closing(database_class()(url := postgres.url(postgres.new_database()), writable=True)) as database:
                ship(tmp_path, database)
        return AuditReader(tmp_path, url)

    return log_of


def passes(call, where):
    """Every filter but the text, written out."""
    second = parse_time(call.time, 0)
    outcomes = {None: [call.outcome], "failure": ["denied", "tool_error", "interrupted"], "refused": ["denied"]}
    return (
        (where.since or 0) <= second < (where.until or 1e12)
        and where.agent in (None, call.agent)
        and where.rule in (None, call.rule, call.allowed_by)
        and call.outcome in outcomes.get(where.outcome, [where.outcome])
        and (call.effect == "write" if where.effect == "not_read" else where.effect in (None, call.effect))
        and (call.attempts > 1 or not where.retried)
    )


async def test_every_page_and_count_is_what_a_plain_scan_gives(log_of):
    chance, records, texts = random.Random(17), [], {}
    pick = chance.choice
    for second in range(150):
        name, argument, result, detail = words = ["".join(chance.choices(PIECES, k=6)) for _ in range(4)]
        fields = {
            "agent": pick("ab"),
            "arguments": {name: [argument, None]},
            "result": result,
            "error": {"detail": detail},
            "outcome": pick(["success", "denied", "tool_error", "approval_required"]),
            "effect": pick(["read", "write", None]),
            "rule": pick(["x", "y", None]),
            "allowed_by": pick(["x", None, None]),
            "attempts": pick([1, 2]),
            "result_cut": pick([None, None, Whole(9000, "")]),
        }
        if second % 10 == 0:  # Its gateway died before it ended.
            fields.update(kind="intent", outcome="interrupted")
        records.append(record(NOON + second, **fields))
        texts[records[-1].call_id] = words

    totals = set()
    with await log_of(records) as log:
        for _ in range(70):
            start = chance.randrange(5)
            text = pick([pick(pick(list(texts.values())))[start : start + pick([1, 2, 5])], pick(PIECES) * 2, None])
            where = Filter(
                agent=pick([None, None, "a"]),
                outcome=pick([None, None, None, "failure", "refused", "success"]),
                effect=pick([None, None, None, "read", "not_read"]),
                rule=pick([None, None, None, "x"]),
                since=pick([None, NOON + 20]),
                until=pick([None, NOON + 131]),
                retried=chance.random() < 0.1,
                search=text and pick([str.upper, str.lower])(text),
            )
            others = {call.call_id: call for call in reversed(records) if passes(call, where)}
            wanted = [key for key in others if any((text or "").casefold() in each.casefold() for each in texts[key])]
            cut = sum(call.result_cut is not None for key, call in others.items() if key not in wanted)
            pages = [search(log, where, 20)]
            while pages[-1].older:
                pages.append(search(log, replace(where, before=pages[-1].older), 20))
            assert [call.call_id for page in pages for call in page.calls] == wanted, where
            assert {(page.total, page.cut) for page in pages} == {(len(wanted), cut)}, where
            assert [call.call_id for call in log.calls(where, expected=3)] == wanted[::-1], where
            totals.add(len(wanted))
    assert 0 in totals
    assert max(totals) > 60


async def test_text_is_found_as_a_person_would_type_it_and_nowhere_else(log_of):
    arguments = {"city": "İSTANBUL", "word": "ışık", "street": "Straße", "pair": ["ab", "cd"], "n": 4711, "on": True}
    result = {"text": "The start[cut: 12,345 characters in all]"}
    call = record(NOON, tool="lookup", arguments=arguments, result=result, result_cut=Whole(12_345, ""))
    with await log_of([msgspec.structs.replace(call, passages=["to Eve@example.org"])]) as log:
        for text in ("istanbul", "IŞIK", "STRASSE", "471", "true", "street", "the start", "eve@"):
            assert search(log, Filter(search=text), 1).total == 1, text
        for text in ("abcd", "abbcd", "ab cd", "lookup", "12,345", '"', "%", "_", "*", "a?"):
            found = search(log, Filter(search=text), 1)
            assert (found.total, found.cut) == (0, 1), text
        assert search(log, Filter(tool="look\0up", search="ab"), 1).total == 0


@pytest.mark.parametrize(
    "text",
    [
        "2024-09-01T12:00:00.000Z",
        "2024-09-01 12:00:00 UTC",
        " 2024-09-01\N{NO-BREAK SPACE}12:00 utc ",
        "2024-09-01 12:00:00",
        "2024-09-01T14:00:00+02:00",
        "2024-09-01T14:00:00 02:00",
        "5m",
        "5 min ago",
    ],
)
def test_a_time_is_read_as_it_is_printed(text):
    assert parse_time(text, NOON + 300) == NOON


@pytest.mark.parametrize("now", [NOON + 0.0009999, NOON + 0.123, NOON + 0.9999998])
def test_a_call_is_in_the_period_that_starts_at_its_printed_time_and_not_in_the_one_that_ends_there(now):
    call = record(now)
    assert read_filter({"since": call.time}, now).admits(call)
    assert not read_filter({"until": call.time}, now).admits(call)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"since": "1h", "until": "2h"}, "before it begins"),
        ({"effect": "wirte"}, 'Did you mean "write"'),
        ({"retried": "often"}, "true or false"),
        ({"search": "\udcff"}, "not UTF-8"),
        ({"search": "x" * 2001}, "longer than 2,000"),
    ],
)
def test_a_filter_that_cannot_be_meant_names_the_cause(typed, message):
    with pytest.raises(ValueError, match=message):
        read_filter(typed, NOON)


def test_csv_keeps_spelling_and_escapes_what_a_terminal_or_spreadsheet_would_act_on():
    spelt = ["می\u200cخواهم", "你好\u3000世界", "❤\ufe0f"]
    lines = list(csv_lines(["text"], [{"text": text} for text in [*spelt, "\x1b[2J\r\n", " =1+1"]]))
    assert lines[1:] == [f'"{text}"\r' for text in [*spelt, r"\u001b[2J\u000d\u000a", "' =1+1"]]
