"""Applying edits to a deployment's files while it serves.

Files are polled by their resolved identity. That sees a Kubernetes ConfigMap's symlink swap and a network mount, where
change notifications do not.
"""

import asyncio
import logging
import time
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from gateway.config.deployment import Deployment, InvalidDeployment, load_deployment
from gateway.events import Events
from gateway.live import Live
from tool_registry.files import Problem, find_files

log = logging.getLogger("callgate")

POLL_SECONDS = 0.3
REMIND_SECONDS = 60
_FIXED_AT_START = ("listen", "store", "audit.database", "telemetry")

Signature = list[tuple[Path, int, int, int]]


class Reloader:
    def __init__(self, live: Live, events: Events) -> None:
        self._live = live
        self._events = events
        self._latest = live.snapshot.deployment  # Names the folders to watch, even when it could not be applied.
        self._tried: Signature | None = None
        self._reminded = 0.0
        self.rejected: list[Problem] = []  # Why the files on disk are not the ones in force.

    async def watch(self) -> None:
        previous = None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                current = await asyncio.to_thread(_signature, self._latest)
                # Only files that have come to rest: half of a policy file may be valid, and lack its deny rules.
                if current == previous != self._tried:
                    await self.reload(current)
                previous = current
            except Exception:
                log.exception("The files could not be reloaded")
            if self.rejected and time.monotonic() - self._reminded > REMIND_SECONDS:
                self._complain()

    async def reload(self, signature: Signature | None = None) -> None:
        serving = self._live.snapshot.deployment
        loaded = await asyncio.to_thread(load_deployment, serving.path, earlier=self._latest)
        if signature is not None and signature != await asyncio.to_thread(_signature, self._latest):
            return
        self._tried, self._latest = signature, loaded
        for key in _FIXED_AT_START if loaded.settings_sound else ():
            if attrgetter(key)(loaded.settings) != attrgetter(key)(serving.settings):
                loaded.problems.append(loaded.source.at(*key.split(".")).error(f"a change to {key} needs a restart"))
        if loaded.version == serving.version and not loaded.problems:
            self.rejected = []
            return
        try:
            await self._live.apply(loaded)
        except InvalidDeployment as invalid:
            self.rejected = [problem for problem in invalid.problems if not problem.warning]
            self._complain()
            problems = [loaded.secrets.elsewhere.text(str(problem)) for problem in self.rejected]
            await self._events.record("reload_failed", None, {"serving": serving.version, "problems": problems})
        else:
            self.rejected = []
            log.info("Reloaded: now serving version %s", loaded.version)
            await self._events.record("reloaded", None, {"version": loaded.version, "replaces": serving.version})

    def _complain(self) -> None:
        self._reminded = time.monotonic()
        problems = self._latest.secrets.elsewhere.text("\n".join(map(str, self.rejected)))
        log.error(
            "The files on disk are NOT in force; still serving %s.\n%s",
            self._live.snapshot.deployment.version,
            problems,
        )


def _signature(deployment: Deployment) -> Signature:
    signature = []
    for watched in deployment.watched:
        with suppress(OSError):
            for path in find_files(watched) if watched.is_dir() else [watched]:
                found = path.stat()
                signature.append((path, found.st_ino, found.st_size, found.st_ctime_ns))
    return signature
