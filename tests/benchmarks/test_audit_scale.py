from benchmarks.audit_scale import APART, COMMON, RARE, queries, write_log
from gateway.audit import reader
from gateway.audit.filters import Filter
from gateway.audit.reader import AuditReader
from gateway.audit.verification import verify
from gateway.config.deployment import STATE_FOLDER


async def test_the_simulated_log_verifies_and_each_query_finds_what_it_is_meant_to(tmp_path):
    config = await write_log(tmp_path / "log", 1000)
    with AuditReader(config.parent / STATE_FOLDER) as log:
        assert (verify(log).problems, len(list(log.calls()))) == ([], 1000)
        for group, label, query in queries(1000):
            rows = query(log)
            assert (rows == 0) == (group == "an absent value"), label
            assert (rows == 10) or group != "common values that rarely meet", label


async def test_the_choice_of_index_never_changes_the_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_PAGE_ROWS", 4)
    config = await write_log(tmp_path / "log", 600)
    with AuditReader(config.parent / STATE_FOLDER) as log:
        everything = list(log.calls())
        for values in (COMMON, APART, *(COMMON | {name: value} for name, value in RARE.items())):
            where = Filter(**values)
            expected = list(filter(where.admits, everything))
            assert expected and list(log.calls(where)) == expected
            assert list(log.calls(where, newest_first=True)) == expected[::-1]
