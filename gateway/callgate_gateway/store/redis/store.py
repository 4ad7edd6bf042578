"""The `Store` over Redis."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from functools import partial
from hashlib import sha1
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from redis import exceptions

from callgate_gateway.config.store import StoreSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import CannotStart, Unavailable
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.store.cache import Cache
from callgate_gateway.store.protocol import GLOBAL, Body, Confirm, T, Ticket
from callgate_gateway.store.redis.batch import Answer, Batch, CommitStatus, Entry
from callgate_gateway.store.redis.client import MAX_CONNECTIONS, connect, describe_masters, scope_on_each_node
from callgate_gateway.store.redis.queue import NO_ANSWER, BatchQueue, Connections, Request
from callgate_gateway.store.redis.shared import Reservation, bring_back, insist_on

log = logging.getLogger("callgate")

FORMAT = 1

_SCRIPT = files(__package__).joinpath("transact.lua").read_bytes()
_SCRIPT_NAME = sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_READ_CACHE_BYTES = 8 << 20
_STARTING_SECONDS = _CLOSING_SECONDS = 2
_FAULTS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)


class RedisStore:
    shared = True

    def __init__(self, settings: StoreSettings, folder: Path, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._client, self._sentinel = connect(settings, folder)
        self._connections = Connections(asyncio.Semaphore(MAX_CONNECTIONS))
        self._process = os.urandom(6).hex()
        self._serials = count(1)
        self._read_cache: Cache[Entry] = Cache(_READ_CACHE_BYTES)
        self._queues: dict[str, BatchQueue] = {}
        self._running = BackgroundTasks()
        self._fit = False
        self._node_scopes: list[str] = []
        self._failing: dict[str, str] = {}  # Why, by scope. In a cluster, some may work while others do not.
        self._clock_offset = 0.0  # The server's time less our monotonic time, erring low.

    @classmethod
    async def open(cls, settings: StoreSettings, folder: Path, clock: Clock) -> "RedisStore":
        """Raises CannotStart for a server that is unfit. One that is away is checked when it first answers."""
        store = cls(settings, folder, clock)
        try:
            with suppress(*_FAULTS):
                async with asyncio.timeout(_STARTING_SECONDS):
                    await store._check_server()
        except CannotStart:
            await store.close()
            raise
        return store

    async def begin(self, scope: str, admit: Body[T], confirm: Confirm[T], *, sync: bool) -> Ticket:
        admitted, txn = await self._submit(scope, admit)
        reservation = Reservation(self._submit) if txn.shared else None
        try:
            if reservation:
                admitted, txn = await reservation.admit(scope, admit, admitted, txn)
            await confirm(txn, admitted)()
        except Exception:
            if reservation:
                await reservation.give_back()
            if txn.undo and not (txn.dry_run or txn.overspent):
                with suppress(Unavailable):
                    await self._submit(scope, txn.undo, insist=True)
            raise
        if reservation:
            reservation.keep()
        return Ticket(scope)

    async def finish(self, ticket: Ticket, settle: Body[None]) -> None:
        _, txn = await self._submit(ticket, settle, insist=True)
        if txn.forwarded:
            await txn.forwarded

    async def transact(self, scope: str, body: Body[T], *, sync: bool = False) -> T:
        outcome, txn = await self._submit(scope, body)
        if txn.on_trial:
            raise ValueError("only `begin` can check a shared counter against a `most`")
        if txn.shared:
            await bring_back(self._submit, txn)
        return outcome

    def _submit(self, scope: str, body: Body[T], *, insist: bool = False) -> Answer[T]:
        request = Request(body, asyncio.get_running_loop().create_future(), insist, time.monotonic())
        (self._queues.get(scope) or self._open_queue(scope)).add(request)
        return request.answer

    async def problem(self) -> str | None:
        return await self._probe(GLOBAL)

    async def partial_outage(self) -> str | None:
        # As a call would reach each node, so that a failover is followed and a frozen node is timed in the same way.
        self._node_scopes = scope_on_each_node(self._client, self._prefix) or self._node_scopes
        if causes := [cause for cause in await asyncio.gather(*map(self._probe, self._node_scopes)) if cause]:
            away = f"{len(causes)} of {len(self._node_scopes)} Redis Cluster nodes"
            return f"{away} cannot be used, so some agents' calls are refused: {causes[0]}"
        return None

    async def _probe(self, scope: str) -> str | None:
        try:
            await self.transact(scope, lambda txn: txn.put("probe", b"", 1))
        except Unavailable as cause:
            return str(cause)
        return None

    async def close(self) -> None:
        await self._running.close(0 if self._failing else _CLOSING_SECONDS)
        for queue in self._queues.values():  # Those that were cancelled before they began.
            queue.close()
        await self._client.aclose()
        if self._sentinel:
            await self._sentinel.aclose()

    def _prefix(self, scope: str) -> str:
        # The braces put a whole scope in one slot of a cluster, which a script requires.
        return f"{self._settings.prefix}:{{@{quote(scope)}}}:"

    def _open_queue(self, scope: str) -> BatchQueue:
        prefix = self._prefix(scope)

        def new_batch(previous: Batch | None) -> Batch:
            return Batch(prefix, self._process, next(self._serials), self._read_cache, self._clock.now(), previous)

        queue = BatchQueue(new_batch, partial(self._deliver, scope), self._connections)

        async def run() -> None:
            try:
                await queue.run_until_empty()
            finally:
                self._queues.pop(scope).close()

        self._queues[scope] = queue
        self._running.spawn(run())
        return queue

    async def _deliver(self, scope: str, batch: Batch, deadline: float, repeated: bool, since: float | None) -> None:
        sent = time.monotonic()
        try:
            if not self._fit:
                await self._check_server()
            since_ms = int((since + self._clock_offset) * 1000) if since else None
            arguments = batch.arguments(int((deadline + self._clock_offset) * 1000), repeated, since_ms)
            time_ms, *reply = await self._run_script(batch.keys(), arguments)
        except (*_FAULTS, CannotStart) as error:
            if (cause := _without_addresses(error)) not in self._failing.values():
                log.error("Calls are being refused: %s (%s)", cause, error)
            self._failing[scope] = cause
            raise Unavailable(cause) from error
        if self._failing.pop(scope, None) and not self._failing:
            log.warning("Redis answers again")
        # A reply that was read late says little of the server's clock, so an offset that agrees with it is kept.
        if not (lowest := time_ms / 1000 - time.monotonic()) <= self._clock_offset <= (time_ms + 1) / 1000 - sent:
            self._clock_offset = lowest
        if reply:
            batch.take_reply(*reply)
            for attempt in batch.attempts:  # Here, since the caller may have timed out.
                written = (txn := attempt.txn).shared and attempt.status is CommitStatus.COMMITTED and not txn.dry_run
                if written and any(spend.amount for spend in txn.shared.values()):
                    txn.forwarded = insist_on(self._submit, txn.shared.values())

    async def _run_script(self, keys: list[str], arguments: list[bytes]) -> Any:
        try:
            return await self._client.execute_command("EVALSHA", _SCRIPT_NAME, len(keys), *keys, *arguments)
        except exceptions.NoScriptError:
            return await self._client.execute_command("EVAL", _SCRIPT, len(keys), *keys, *arguments)

    async def _check_server(self) -> None:
        try:
            masters = await describe_masters(self._client)
        except exceptions.AuthenticationError:
            raise CannotStart("Redis refuses the user name or password") from None
        except exceptions.RedisClusterException as error:
            if "not enabled" in str(error):
                raise CannotStart("Redis is not a cluster: remove `cluster: true` from the store") from None
            raise
        for info in masters:
            if info.get("loading"):  # Until it has read its append-only file, it says that it has none.
                raise exceptions.BusyLoadingError("its settings cannot be checked yet")
            if cause := _unfit(info, self._settings):
                raise CannotStart(cause)
        key = self._prefix(GLOBAL) + "@format"
        await self._client.set(key, FORMAT, nx=True)
        if (found := int(await self._client.get(key) or FORMAT)) > FORMAT:
            raise CannotStart(f"Redis holds format {found}, from a later Callgate; this one reads format {FORMAT}")
        self._fit = True


def _unfit(info: dict[str, Any], settings: StoreSettings) -> str | None:
    if info.get("cluster_enabled") and not settings.cluster:
        return "Redis is a node of a cluster: set `cluster: true` beside the store's url"
    if info.get("redis_mode") == "sentinel":
        return "the store's url names a Sentinel: list it under `sentinels`, and put the master's name in the url"
    if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
        return "Redis may evict keys, and so forget limits and idempotency keys: set `maxmemory-policy noeviction`"
    if settings.require_persistence and not info.get("aof_enabled"):
        return "Redis would forget approvals, halts and idempotency keys if it restarted: set `appendonly yes`"
    return None


def _without_addresses(error: Exception) -> str:
    """For /readyz, which needs no key."""
    match error:
        case CannotStart():
            return str(error)
        case exceptions.TimeoutError() | TimeoutError():
            return NO_ANSWER
        case exceptions.AuthenticationError():
            return "Redis refuses the user name or password"
        case exceptions.BusyLoadingError():
            return "Redis is loading its data"
        case exceptions.OutOfMemoryError():
            return "Redis is out of memory"
        case exceptions.ClusterDownError():
            return "the Redis cluster is down"
        case exceptions.ResponseError():
            return "Redis refuses commands"
    return "Redis cannot be reached"
