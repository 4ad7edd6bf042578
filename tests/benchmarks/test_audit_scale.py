from benchmarks.audit_scale import queries, write_log
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.verification import verify
from callgate_gateway.config.state_location import STATE_FOLDER


async def test_the_simulated_log_verifies_and_each_query_finds_what_it_is_meant_to(tmp_path):
    config = await write_log(tmp_path / "log", 1000)
    with AuditReader(config.parent / STATE_FOLDER) as log:
        assert (verify(log).problems, len(list(log.calls()))) == ([], 1000)
        for group, label, query in queries(1000):
            rows = query(log)
            assert (rows == 0) == (group == "an absent value"), label
            assert (rows == 10) or group != "common values that rarely meet", label
