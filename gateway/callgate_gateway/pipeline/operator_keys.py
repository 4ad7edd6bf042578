"""Telling a key that has stayed in the files from one that was removed and put back.

The store has a random stamp for each operator's key, and a console session is good only while its key has the stamp
that it began under. A process that serves files without the key deletes the stamp, for every replica. For a session
that a token opened, the role that the files give to tokens stands in for the key.
"""

import asyncio
import secrets
from contextlib import suppress

import msgspec

from callgate_gateway.auth.identity import Operator, hash_key
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_gateway.store.protocol import GLOBAL, Store, Transaction

_ENTRY = "console-keys"
_KEPT_SECONDS = 24 * 3600  # From the latest sign-in, and so longer than any session.
_RETRY_SECONDS = 1


def key_id(operator: str, key_sha256: str) -> str:
    return hash_key(f"{operator} {key_sha256}")


class OperatorKeys:
    def __init__(self, store: Store, snapshots: SnapshotManager) -> None:
        self._store = store
        self._snapshots = snapshots
        self._in_force = self._read_files()
        self._unstored = [self._in_force]  # Each set of keys that has been in force, until the store has been told.
        self._tasks = BackgroundTasks()
        snapshots.listeners.append(self._follow)

    async def stamp(self, key: str) -> str:
        """For a new session."""
        await self.store_removals()
        fresh = secrets.token_hex(8)

        def body(txn: Transaction) -> str:
            stamps = {key: fresh} | _stamps(txn)
            txn.put(_ENTRY, msgspec.json.encode(stamps), _KEPT_SECONDS)
            return stamps[key]

        return await self._store.transact(GLOBAL, body)

    async def has_stamp(self, key: str, stamp: str) -> bool:
        await self.store_removals()
        return (await self._store.transact(GLOBAL, _stamps)).get(key) == stamp

    async def start(self) -> None:
        """A key may have been removed while no gateway was running."""
        try:
            await self.store_removals()
        except Unavailable:
            self._tasks.spawn(self._keep_trying())

    async def close(self) -> None:
        await self._tasks.close()
        with suppress(Unavailable):
            await self.store_removals()

    async def store_removals(self) -> None:
        if not (told := list(self._unstored)):
            return
        stayed = frozenset.intersection(*told)

        def body(txn: Transaction) -> None:
            before = _stamps(txn) if txn.get(_ENTRY) else None
            after = dict.fromkeys(stayed, "") if before is None else {key: before[key] for key in stayed & set(before)}
            if after != before:
                txn.put(_ENTRY, msgspec.json.encode(after), _KEPT_SECONDS)

        await self._store.transact(GLOBAL, body, sync=True)
        self._unstored = [keys for keys in self._unstored if not any(keys is each for each in told)]

    def _follow(self) -> None:
        before, self._in_force = self._in_force, self._read_files()
        if before - self._in_force:
            self._unstored.append(self._in_force)
            self._tasks.spawn(self._keep_trying())

    async def _keep_trying(self) -> None:
        while self._unstored:
            try:
                await self.store_removals()
            except Unavailable:
                await asyncio.sleep(_RETRY_SECONDS)

    def _read_files(self) -> frozenset[str]:
        deployment = self._snapshots.snapshot.deployment
        holders, jwt = deployment.keyring.holders().items(), deployment.settings.jwt
        keys = [key_id(who.name, key) for who, hashes in holders if isinstance(who, Operator) for key in hashes]
        return frozenset([*keys, *(jwt.operator_roles.values() if jwt else ())])


def _stamps(txn: Transaction) -> dict[str, str]:
    return msgspec.json.decode(txn.get(_ENTRY) or b"{}", type=dict[str, str])
