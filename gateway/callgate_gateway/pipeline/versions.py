"""The version of the files that was last served, kept so that a start can say what has changed since."""

import asyncio
import logging
import zlib
from typing import Any

import msgspec

from callgate_gateway.audit.events import Events
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.config.edits import Outline, edits, outline
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.protocol import FOREVER, GLOBAL, Store, Transaction

log = logging.getLogger("callgate")


class _Served(msgspec.Struct):
    version: str
    files: Outline


class Versions:
    def __init__(self, store: Store, events: Events) -> None:
        self._store = store
        self._events = events
        self._files: Outline = {}

    async def start(self, deployment: Deployment) -> None:
        self._files = await asyncio.to_thread(outline, deployment)
        last = await self._exchange(deployment.version)
        if last is None:
            return
        found = await asyncio.to_thread(edits, last.files, self._files)
        if found["edits"] or last.version != deployment.version:
            versions = {"version": deployment.version, "replaces": last.version}
            await self._events.record("started_changed", None, versions | found)

    async def reloaded(self, deployment: Deployment) -> dict[str, Any]:
        """Gives the edits."""
        before, self._files = self._files, await asyncio.to_thread(outline, deployment)
        await self._exchange(deployment.version)
        return await asyncio.to_thread(edits, before, self._files)

    async def _exchange(self, version: str) -> _Served | None:
        """One step, so that of several replicas only the first to start finds a difference."""
        packed = await asyncio.to_thread(lambda: zlib.compress(msgspec.json.encode(_Served(version, self._files))))

        def body(txn: Transaction) -> bytes | None:
            if (stored := txn.get("files")) == packed:
                return None
            txn.put("files", packed, FOREVER)
            return stored

        try:
            stored = await self._store.transact(GLOBAL, body)
        except Unavailable as cause:
            log.warning("Version %s could not be compared with the one last served: %s", version, cause)
            return None
        return msgspec.json.decode(zlib.decompress(stored), type=_Served) if stored else None
