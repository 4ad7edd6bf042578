import random
from contextlib import closing
from itertools import product

import pytest

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord
from callgate_gateway.audit.shipping import ship
from callgate_gateway.audit.sources import database_class
from callgate_gateway.core.call import new_id

VALUES = {
    "agent": ["a", "a\tb", "ab", "é"],
    "run_id": ["implicit", "r"],
    "tool": ["look", "pay"],
    "outcome": ["success", "unknown_tool"],
}


@pytest.mark.parametrize("in_postgres", [False, True])
async def test_every_filter_finds_what_a_scan_would(tmp_path, request, internals, in_postgres):
    internals.lower_limit("rows in a lookup", 4)
    chance, log, records = random.Random(0), AuditLog(tmp_path), []
    fixed = {"kind": "call", "time": "", "arguments": {}, "executed": "no", "door": "http", "version": ""}
    for second in range(300):
        fields = {name: chance.choice([*values, *[None] * (name == "agent")]) for name, values in VALUES.items()}
        records.append(CallRecord(call_id=new_id(second), effect=chance.choice(["read", None]), **fixed, **fields))
        await log.end(records[-1])
    await log.close()
    url = None
    if in_postgres:
        postgres = request.getfixturevalue("postgres")
        with closing(database_class()(url := postgres.url(postgres.new_database()), writable=True)) as database:
            ship(tmp_path, database)

    with AuditReader(tmp_path, url) as reader:
        for values in product(*([None, *values] for values in VALUES.values())):
            where = Filter(*values, since=chance.choice([None, 50]), before=chance.choice([None, records[250].call_id]))
            newest_first = chance.random() < 0.5
            expected = list(filter(where.admits, records[::-1] if newest_first else records))
            assert list(reader.calls(where, newest_first=newest_first)) == expected, where


async def test_names_that_a_caller_makes_up_add_no_facets(start):
    gateway = await start()
    for n in range(5):
        await gateway.call(f"tool{n}", run=f"run{n}")
        await gateway.call(f"tool{n}", [1], run=f"run{n}")
    with AuditReader(gateway.folder / ".callgate") as log:
        assert log.source.query("SELECT count(DISTINCT facet) FROM records") == [(2,)]
        assert len(list(log.calls(Filter(tool="tool3")))) == 2
