"""Each replica's status, left in the shared store, so that any of them can show the whole fleet."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec

from callgate_gateway.api.monitoring import status
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.store.protocol import GLOBAL, Transaction

REPORT_SECONDS = 11
_SILENT_SECONDS = 45
_FORGOTTEN_SECONDS = 3600
_LEAVING_SECONDS = 0.25
_ROSTER = "replicas"


class Replica(msgspec.Struct):
    id: str  # Of its chain in the audit log.
    host: str
    pid: int
    version: str  # Of the deployment's files.
    reported: str
    calls_in_flight: int
    problems: list[str]
    upstreams_down: dict[str, str | None]  # With the cause.
    circuits: dict[str, str]
    silent: bool = False  # It died, or cannot reach the store. The rest is as it last reported.


async def fleet(gateway: Gateway) -> list[Replica]:
    """This replica first. Raises Unavailable."""
    own = await _describe(gateway)
    if not gateway.store.shared:
        return [own]
    stored = await gateway.store.transact(GLOBAL, _reports)
    others = [msgspec.json.decode(report, type=Replica) for name, report in stored.items() if name != own.id]
    for other in others:
        other.silent = other.reported < timestamp(gateway.clock.now() - _SILENT_SECONDS)
    return [own, *sorted(others, key=lambda other: (other.host, other.pid))]


@asynccontextmanager
async def reporting(gateway: Gateway) -> AsyncIterator[None]:
    """A replica that stops in good order takes its report away, so one that is left and goes silent is news."""
    if not gateway.store.shared:
        yield
        return
    task = asyncio.create_task(_keep_reporting(gateway))
    try:
        yield
    finally:
        task.cancel()
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                await gateway.store.transact(GLOBAL, lambda txn: txn.delete(f"{_ROSTER}:{gateway.audit.chain}"))


async def report(gateway: Gateway) -> None:
    own = await _describe(gateway)

    def body(txn: Transaction) -> None:
        txn.put(f"{_ROSTER}:{own.id}", msgspec.json.encode(own), _FORGOTTEN_SECONDS)
        # Every replica writes the roster, so each does it seldom.
        roster = _roster(txn)
        if roster.get(own.id, 0) < txn.now - _FORGOTTEN_SECONDS:
            kept = {name: time for name, time in roster.items() if time > txn.now - 2 * _FORGOTTEN_SECONDS}
            txn.put(_ROSTER, msgspec.json.encode(kept | {own.id: txn.now}), 2 * _FORGOTTEN_SECONDS)

    await gateway.store.transact(GLOBAL, body)


async def _keep_reporting(gateway: Gateway) -> None:
    while True:
        with suppress(Unavailable):
            await report(gateway)
        await asyncio.sleep(REPORT_SECONDS)


def _roster(txn: Transaction) -> dict[str, float]:
    return msgspec.json.decode(txn.get(_ROSTER) or b"{}", type=dict[str, float])


def _reports(txn: Transaction) -> dict[str, bytes]:
    return {name: stored for name in _roster(txn) if (stored := txn.get(f"{_ROSTER}:{name}"))}


async def _describe(gateway: Gateway) -> Replica:
    state = await status(gateway)
    problems = [f"Calls are refused: {problem}" for problem in state["unavailable"]]
    if state["rejected_edit"]:
        problems.append(f"An edit was rejected: {state['rejected_edit'][0]}")
    if state["audit_database"] not in (None, "shipping"):
        problems.append(f"The audit database: {state['audit_database']}")
    return Replica(
        id=gateway.audit.chain,
        host=socket.gethostname(),
        pid=os.getpid(),
        version=state["version"],
        reported=timestamp(gateway.clock.now()),
        calls_in_flight=gateway.in_flight,
        problems=problems,
        upstreams_down={name: each["problem"] for name, each in state["upstreams"].items() if each["state"] == "down"},
        circuits=state["circuits"],
    )
