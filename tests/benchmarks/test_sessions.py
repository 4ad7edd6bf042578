import sys

import pytest

from benchmarks.sessions import measure
from tests.support import stateful_server


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_every_agent_is_served_and_idle_sessions_end(tmp_path):
    found = await measure(tmp_path, stateful_server.command(tmp_path), "get", agents=2, cap=2, idle_seconds=0.2)
    assert found.served == 2 and found.most_sessions <= 2
    assert found.before.sessions == 1 and found.before.servers_mb > 0
