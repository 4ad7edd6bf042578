"""Three `callgate serve` processes, each in a folder of its own, on one Redis and one PostgreSQL."""

import asyncio
import json
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults.evidence import Evidence, Record
from tests.support.commands import CALLGATE, environment
from tests.support.gateway import write_deployment
from tests.support.postgres_server import PostgresServer
from tests.support.redis_servers import RedisServer
from tests.support.server_process import ServerProcess

REPLICAS = 3
_DATABASE = "postgres"
_STOPPING_SECONDS = 60
_RECORDS = """
SELECT kind, id, outcome,
    coalesce(body::json ->> 'trace_id', tool || ' ' || (body::json #>> '{arguments,ref}')), body::json ->> 'purpose'
FROM callgate.records
"""


@dataclass
class Fleet:
    redis: RedisServer
    postgres: PostgresServer
    replicas: list[ServerProcess]
    evidence: Evidence

    def running(self) -> list[ServerProcess]:
        return [replica for replica in self.replicas if replica.url]

    async def kill(self, replica: ServerProcess) -> None:
        replica.url = None  # Its port may become someone else's.
        if replica.process.returncode is not None:
            self.evidence.replica_problems.append(f"a replica ended by itself: {replica.output[-2000:]}")
        await replica.kill()

    async def terminate(self, replica: ServerProcess) -> None:
        replica.process.terminate()
        status = await asyncio.wait_for(replica.process.wait(), _STOPPING_SECONDS)
        replica.url = None
        if status:
            self.evidence.replica_problems.append(f"a replica ended with status {status}: {replica.output[-2000:]}")

    async def stop_and_read_log(self) -> None:
        """Nothing is shipped by hand: the log is what the replicas themselves left."""
        await asyncio.gather(*map(self.terminate, self.replicas))
        for replica in self.replicas:
            if (start := replica.output.find("Traceback")) >= 0:
                self.evidence.replica_problems.append(f"a replica logged a crash: {replica.output[start:][:4000]}")
        self.evidence.log = [Record(*row) for row in self.postgres.execute(_DATABASE, _RECORDS)]
        self.evidence.verify_problems = await asyncio.to_thread(self._verify)

    def _verify(self) -> list[str]:
        command = [*CALLGATE, "audit", "verify", "--json", "-c", str(self.replicas[0].config)]
        ran = subprocess.run(command, env=environment(), capture_output=True, text=True)
        if ran.returncode:
            return [f"audit verify failed: {ran.stdout}{ran.stderr}"]
        verified, held = json.loads(ran.stdout)["records"], len(self.evidence.log)
        return [] if verified == held else [f"audit verify saw {verified} records, and the database holds {held}"]


@asynccontextmanager
async def open_fleet(evidence: Evidence, **files: Any) -> AsyncIterator[Fleet]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="callgate-faults")))
        redis = stack.enter_context(RedisServer(folder / "redis", "appendfsync always"))
        postgres = stack.enter_context(PostgresServer())
        shared = {"store": redis.url, "audit": {"database": postgres.url(_DATABASE)}}
        replicas = [ServerProcess(write_deployment(folder / str(n), **shared, **files)) for n in range(REPLICAS)]
        for replica in replicas:
            stack.push_async_callback(replica.stop)
        async with asyncio.TaskGroup() as starting:
            for replica in replicas:
                starting.create_task(replica.start())
        yield Fleet(redis, postgres, replicas, evidence)
