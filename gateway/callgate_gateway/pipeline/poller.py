"""Keeping up with what other replicas change: halts, pins and the key of the fingerprints.

Every call needs these, and reading them would cost it another round trip, so a process works from copies. A call never
goes ahead on a copy that is older than `MAX_AGE_SECONDS`.
"""

import asyncio
import logging
import time
from contextlib import suppress
from math import inf

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.runs.halts import Halts

log = logging.getLogger("callgate")

POLL_SECONDS = 0.25
MAX_AGE_SECONDS = 0.75


class StatePoller:
    def __init__(self, halts: Halts, fingerprints: Fingerprints, snapshots: SnapshotManager, *, shared: bool) -> None:
        self._halts = halts
        self._fingerprints = fingerprints
        self._snapshots = snapshots
        self._max_age = MAX_AGE_SECONDS if shared else inf
        self.good_until = -inf  # By `time.monotonic`. A call that finds it past must `refresh` first.

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                with suppress(Unavailable):
                    await self.refresh()
            except Exception:
                log.exception("The fleet's state could not be read")

    async def refresh(self) -> None:
        asked = time.monotonic()
        # Together, so that they share a round trip.
        await asyncio.gather(self._halts.refresh(), self._fingerprints.refresh(), self._snapshots.refresh_pins())
        self.good_until = asked + self._max_age
