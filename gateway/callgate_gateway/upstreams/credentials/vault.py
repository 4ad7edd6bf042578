"""Where tokens are kept. It outlives a reload."""

import asyncio
import os
import secrets
from functools import cached_property
from pathlib import Path

from callgate_gateway.config.deployment import Deployment
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.issued_tokens import IssuedTokens
from callgate_gateway.core.locks import folder_locked
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.store.protocol import FOREVER, GLOBAL, Body, Puts, Store, T, Transaction

KEY_FILE = "token.key"
GATEWAY = "\x00gateway"  # The SDK's user for the gateway's own token. No user can have this name.
_CLOSE_SECONDS = 15
_UPSTREAMS = "oauth-upstreams"


def _upstreams(txn: Transaction) -> list[str]:
    return (txn.get(_UPSTREAMS) or b"").decode().splitlines()


def note_upstream(txn: Transaction, name: str) -> None:
    if name not in (names := _upstreams(txn)):
        txn.put(_UPSTREAMS, "\n".join([*names, name]).encode(), FOREVER)


class Vault:
    """It keeps tokens in memory, as `check` wants, unless it is told to expect a store."""

    def __init__(self) -> None:
        self.keys: tuple[str, ...] = ()  # The `token_key` in force.
        self.issued = IssuedTokens()
        self.renewals = BackgroundTasks()
        self._store: Store | None = None
        self._folder: Path | None = None
        self._memory: Puts = {}
        self._ready = asyncio.Event()
        self._ready.set()
        self._closed = False

    def follow(self, deployment: Deployment) -> None:
        self.keys = deployment.settings.token_key
        if self.issued.any or any(each.auth for each in deployment.settings.upstreams.values()):
            deployment.secrets.include(self.issued)

    def expect_store(self) -> None:
        """Upstreams connect while it opens."""
        self._ready.clear()

    def keep_in(self, store: Store, state_folder: Path) -> None:
        self._store, self._folder = store, state_folder
        self._ready.set()

    @property
    def shared(self) -> bool:
        return self._store is not None and self._store.shared

    @cached_property
    def local_key(self) -> str:
        """Made on first use, in a file of its own, so that a copy of the database holds no readable token."""
        if self._folder is None:
            return secrets.token_hex(32)
        path = self._folder / KEY_FILE
        with folder_locked(self._folder), open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
            if not (key := file.read().strip()):
                file.write(key := secrets.token_hex(32))
                file.flush()
                os.fsync(file.fileno())
        return key

    async def opened(self) -> None:
        await self._ready.wait()

    async def transact(self, body: Body[T], *, sync: bool = False) -> T:
        await self.opened()
        if self._closed:
            raise Unavailable("the gateway is stopping")
        if self._store:
            return await self._store.transact(GLOBAL, body, sync=sync)
        return body(Transaction(0, self._memory, lambda key: self._memory.get(key, (None, 0))[0]))

    async def upstreams(self) -> list[str]:
        """Those that have had tokens, which may since have left the settings."""
        return await self.transact(_upstreams)

    async def close(self) -> None:
        """A renewal that is under way has spent its refresh token, so its answer must still be stored."""
        await self.renewals.wait(_CLOSE_SECONDS)
        self._closed = True
