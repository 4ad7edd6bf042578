import asyncio
import os
import signal
from pathlib import Path

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from tests.support.commands import process
from tests.support.gateway import tool, write_deployment
from tests.support.http_service import HANG
from tests.support.server_process import server_process
from tests.support.waiting import until

FRESH_CONNECTION = {"Connection": "close"}


def workers_of(server):
    pid = server.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in children if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes()]


def test_workers_need_redis(tmp_path):
    with process("serve", "-c", write_deployment(tmp_path), "--workers", 2) as refused:
        assert "--workers needs Redis" in refused.stderr.read()
        assert refused.wait() == 1


async def test_workers_share_a_limit_are_replaced_and_drain_on_sigterm(tmp_path, api, redis_store, postgres):
    database = postgres.url(postgres.new_database())
    config = write_deployment(
        tmp_path,
        tools=[tool("look"), tool("pay", "POST")],
        policy={"limits": [{"id": "few", "per": "agent", "tools": ["look"], "calls": 10}]},
        upstreams={"api": {"url": api.url}},
        store=redis_store,
        audit={"database": database},
    )
    async with server_process(config, "--workers", "2") as server:
        await until(lambda: "Serving on" in server.output, 60)
        await asyncio.gather(*(server.call("look", {"n": n}, headers=FRESH_CONNECTION) for n in range(20)))
        assert len(api.received) == 10

        os.kill(workers_of(server)[0], signal.SIGKILL)
        await until(lambda: server.output.count("Serving on") == 2, 60)
        workers = workers_of(server)
        assert len(workers) == 2

        api.next("/pay", HANG)
        paying = asyncio.create_task(server.outcome("pay"))
        await until(lambda: len(api.received) == 11)
        server.process.terminate()
        await until(lambda: server.output.count("Stopping") == 2)
        api.release()
        assert (await paying, await server.process.wait()) == ("success", 0)
    assert not any(Path(f"/proc/{pid}").exists() for pid in workers)
    with AuditReader(tmp_path, database) as log:
        assert len(list(log.calls(Filter()))) == 21
