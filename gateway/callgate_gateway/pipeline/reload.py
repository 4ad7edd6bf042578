"""Applying edits to a deployment's files while it serves.

Files are polled by their resolved identity. That sees a Kubernetes ConfigMap's symlink swap and a network mount, where
change notifications do not.
"""

import asyncio
import logging
import time
from operator import attrgetter
from pathlib import Path

from callgate_gateway.audit.events import Events
from callgate_gateway.config.deployment import Deployment, InvalidDeployment, load_deployment
from callgate_gateway.config.folders import Signature, signature_of
from callgate_gateway.config.loosening import loosenings
from callgate_gateway.config.revocation import revoke
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_gateway.pipeline.versions import Versions
from callgate_registry.files import Problem

log = logging.getLogger("callgate")

POLL_SECONDS = 0.3
REMIND_SECONDS = 60
_FIXED_AT_START = ("listen", "tls", "store", "state_dir", "audit.database", "telemetry")


class Reloader:
    def __init__(self, snapshots: SnapshotManager, events: Events, versions: Versions, state_folder: Path) -> None:
        self._versions = versions
        self._state_folder = state_folder
        self._snapshots = snapshots
        self._events = events
        self._latest = snapshots.snapshot.deployment  # Names the folders to watch, even when it could not be applied.
        self._reminded = 0.0
        self._turn = asyncio.Lock()
        self._restricted = False  # Whether less access is in force than the serving version gives.
        self.rejected: list[Problem] = []  # Why the files on disk are not the ones in force.

    async def watch(self) -> None:
        previous = None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                current = await asyncio.to_thread(signature_of, *self._latest.watched)
                # Only files that have come to rest: half of a policy file may be valid, and lack its deny rules.
                if current == previous != self._latest.signature:
                    await self.reload(current)
                previous = current
            except Exception:
                log.exception("The files could not be reloaded")
            if self.rejected and time.monotonic() - self._reminded > REMIND_SECONDS:
                self._complain()

    async def reload(self, signature: Signature | None = None) -> None:
        async with self._turn:
            await self._reload(signature)

    async def _reload(self, signature: Signature | None) -> None:
        serving = self._snapshots.snapshot.deployment
        loaded = await asyncio.to_thread(load_deployment, serving.path, earlier=self._latest)
        if signature is not None and signature != await asyncio.to_thread(signature_of, *self._latest.watched):
            return
        self._latest = loaded
        loaded.problems += _needing_restart(serving, loaded)
        if loaded.version == serving.version and not loaded.problems and not self._restricted:
            self.rejected = []
            return
        # First, since the edit may be rejected, or wait for an upstream.
        restricted, losses = await asyncio.to_thread(revoke, serving, loaded)
        if losses:
            self._restricted = True
            self._snapshots.restrict(restricted)
        try:
            await self._snapshots.apply(loaded)
        except InvalidDeployment as invalid:
            self.rejected = [problem for problem in invalid.problems if not problem.warning]
            await self._report_rejected(serving, loaded, losses)
        else:
            self.rejected, self._restricted = [], False
            await self._report_applied(serving, loaded)

    async def _report_rejected(self, serving: Deployment, loaded: Deployment, losses: list[str]) -> None:
        self._complain()
        problems = [loaded.secrets.elsewhere.text(str(problem)) for problem in self.rejected]
        await self._events.record("reload_failed", None, {"serving": serving.version, "problems": problems})
        if losses:
            log.warning("What the rejected edit revokes is in force: %s", "; ".join(losses))
            await self._events.record("access_revoked", None, {"serving": serving.version, "changes": losses})

    async def _report_applied(self, replaced: Deployment, loaded: Deployment) -> None:
        log.info("Reloaded: now serving version %s", loaded.version)
        if (named := loaded.state().folder) != self._state_folder:
            advice = "set state_dir to a folder that outlives a release"
            log.warning("State stays in %s, but a restart would look in %s: %s", self._state_folder, named, advice)
        versions = {"version": loaded.version, "replaces": replaced.version}
        if changes := list(loosenings(replaced.policy, loaded.policy)):
            log.warning("Policy was loosened: %s", "; ".join(changes))
            await self._events.record("policy_loosened", None, {**versions, "changes": changes})
        await self._events.record("reloaded", None, versions | await self._versions.reloaded(loaded))

    def _complain(self) -> None:
        self._reminded = time.monotonic()
        problems = self._latest.secrets.elsewhere.text("\n".join(map(str, self.rejected)))
        log.error(
            "The files on disk are NOT in force; still serving %s.\n%s",
            self._snapshots.snapshot.deployment.version,
            problems,
        )


def _needing_restart(serving: Deployment, loaded: Deployment) -> list[Problem]:
    return [
        loaded.source.at(*key.split(".")).error(f"a change to {key} needs a restart")
        for key in (_FIXED_AT_START if loaded.settings_sound else ())
        if attrgetter(key)(loaded.settings) != attrgetter(key)(serving.settings)
    ]
