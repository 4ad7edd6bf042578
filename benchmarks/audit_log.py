"""Writes a large audit log of simulated calls, which verifies, over the seven days that end now.

    python -m benchmarks.audit_log FOLDER CALLS [--database URL]

It has 50 tools, 5 agents and runs of 20 calls. Its last calls include a run of 10,000 steps, `long` of `agent0`, and
`tool49` is quiet and fails for the last ten minutes. One call in 100,000 has "Needle-7431" in its result.
"""

import argparse
import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.records import CallRecord, EventRecord
from callgate_gateway.audit.shipping import ship
from callgate_gateway.audit.sources import database_class
from callgate_gateway.config.state_location import STATE_FOLDER
from callgate_gateway.core.call import IMPLICIT_RUN, new_id
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.outcome import Try

SECONDS = 7 * 86_400 - 3600
LONG_RUN = "agent0", "long"
LONG_STEPS = 10_000
NEEDLE = "Needle-7431"
FAILING_TOOL = "tool49"
_WORDS = "invoice order refund customer shipment ticket account report Zürich café overdue paid draft 東京".split()  # noqa: SIM905
_OUTCOMES = ["success"] * 90 + ["invalid_arguments"] * 4 + ["denied"] * 2
_OUTCOMES += ["upstream_failed"] * 3 + ["upstream_timeout"]


def records(calls: int, end: float) -> Iterator[CallRecord | EventRecord]:
    chance = random.Random(0)
    for number in range(calls):
        now, slot = end - SECONDS * (1 - number / calls), number % 10
        agent, run_id = f"agent{slot % 5}", f"run{number // 200}-{slot}" if slot else IMPLICIT_RUN
        if number >= calls - 2 * LONG_STEPS and number % 2:
            agent, run_id = LONG_RUN
        elif slot and number % 200 < 10:
            detail = {"agent": agent, "run_id": run_id, "goal": "Find it.", "parent": None}
            yield EventRecord(
                event_id=new_id(now), time=timestamp(now), operator=None, action="run_opened", detail=detail
            )
        tool, outcome = int(49 * chance.random() ** 2), chance.choice(_OUTCOMES)
        if slot == 0 and (now > end - 600 or chance.random() < 0.002):
            tool, outcome = 49, "upstream_failed" if now > end - 600 else "success"
        yield from _call(number, now, agent, run_id, tool, outcome, chance)


def _call(
    number: int, now: float, agent: str, run_id: str, tool: int, outcome: str, chance: random.Random
) -> Iterator[CallRecord]:
    asked = {"call_id": new_id(now), "time": timestamp(now), "agent": agent, "run_id": run_id, "tool": f"tool{tool}"}
    asked |= {"door": "http", "version": "0" * 12, "upstream": "api", "effect": "read" if tool % 4 else "write"}
    asked |= {"arguments": {"query": f"{chance.choice(_WORDS)} {number}", "limit": 20}}
    asked |= {"rule": "no-exports", "verdict": "deny"} if outcome == "denied" else {"rule": "all", "verdict": "allow"}
    call = CallRecord(kind="call", outcome=outcome, executed="no", duration_ms=0.2, **asked)
    if outcome not in ("invalid_arguments", "denied"):
        yield CallRecord(kind="intent", outcome="running", executed="unknown", **asked)
        call.duration_ms = round(chance.lognormvariate(3 + tool % 4, 0.7), 1)
        call.executed, call.attempts = "yes", 1 + (chance.random() < 0.03)
        call.tries = [Try("http_503", 1.0)] * (call.attempts - 1) + [Try(outcome, call.duration_ms)]
    if outcome == "success" or number % 100_000 == 5000:
        note = NEEDLE if number % 100_000 == 5000 else " ".join(chance.choices(_WORDS, k=6))
        call.result = {"id": f"{chance.getrandbits(48):012x}", "total": number, "currency": "EUR", "note": note}
    if outcome != "success":
        call.error = {"code": outcome, "message": "A simulated failure."}
    yield call


async def _append(folder: Path, written: Iterator[CallRecord | EventRecord]) -> None:
    log = AuditLog(folder)
    await log.start()
    while batch := [log.begin(record, synced=False) for record in islice(written, 5000)]:
        await batch[-1]
    await log.close()


def write_log(folder: Path, calls: int, database: str | None = None, end: float | None = None) -> Path:
    """Returns the folder's config."""
    asyncio.run(_append(folder / STATE_FOLDER, records(calls, end or time.time())))
    if database:
        with closing(database_class()(database, writable=True)) as fleet:
            ship(folder / STATE_FOLDER, fleet)
            fleet.query("VACUUM ANALYZE")
    (config := folder / "callgate.yaml").write_text("{}")
    return config


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("calls", type=int)
    parser.add_argument("--database", help="also ship it to this PostgreSQL")
    print(write_log(**vars(parser.parse_args())))
