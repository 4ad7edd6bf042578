"""The snapshot in force, and the upstreams behind it."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from callgate_gateway.config.deployment import Deployment, InvalidDeployment
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.pipeline.snapshot import Snapshot, build_snapshot
from callgate_gateway.upstreams.credentials import credentials_for
from callgate_gateway.upstreams.credentials.vault import Vault
from callgate_gateway.upstreams.mcp.context import gateway_files
from callgate_gateway.upstreams.mcp.session import SessionHistory
from callgate_gateway.upstreams.mcp.upstream import McpUpstream
from callgate_gateway.upstreams.pins import TOOL, Pins
from callgate_gateway.upstreams.upstream import Upstream
from callgate_registry.files import Problem, has_errors
from callgate_registry.settings import CallSettings, Marks

log = logging.getLogger("callgate")

FIRST_LISTING_SECONDS = 5
_INSPECT_SECONDS = 15
_RETRY_SECONDS = 1


class SnapshotManager:
    def __init__(self, deployment: Deployment, clock: Clock) -> None:
        self.session_history = SessionHistory()
        self.vault = Vault()
        self._clock = clock
        self.listeners: list[Callable[[], None]] = []
        # Also told when only a list of resources has changed, which makes no new snapshot.
        self.offer_listeners: list[Callable[[], None]] = []
        self.pins: Pins | None = None  # Without them, as for `check`, every listing is taken as it is.
        self._reported: set[Problem] | None = None
        self._first_listing_deadline = asyncio.get_running_loop().time() + FIRST_LISTING_SECONDS
        self._relisted: set[str] = set()
        self._relisting: asyncio.Task[None] | None = None
        self._unused: set[Upstream] = set()  # Open, but not in the snapshot.
        self._tasks = BackgroundTasks()
        upstreams = {name: self._connect(name, deployment) for name in deployment.settings.upstreams}
        self.snapshot = build_snapshot(deployment, upstreams, None)

    def require_sound(self) -> None:
        if has_errors(self.snapshot.problems):
            raise InvalidDeployment(self.snapshot.problems)
        self._reported = set()
        self._report()

    async def first_listings(self, until: float | None = None) -> None:
        """Just after the start, gives upstreams a moment to say what tools they have."""
        until = until or self._first_listing_deadline
        if asyncio.get_running_loop().time() < until:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    for upstream in self.snapshot.upstreams.values():
                        await upstream.first_contact()
                    if self._relisting:
                        await asyncio.shield(self._relisting)

    def hold_to(self, pins: Pins) -> None:
        """A server may have listed its tools while the store was opening. Those are withdrawn until pins are read."""
        self.pins = pins
        upstreams = self.snapshot.upstreams.items()
        if listed := [name for name, upstream in upstreams if _has_pins(upstream)]:
            self.rebuild()
            for name in listed:
                self._want_pins(name)

    def rebuild(self) -> None:
        self._swap(build_snapshot(self.snapshot.deployment, self.snapshot.upstreams, self.pins))

    def restrict(self, deployment: Deployment) -> None:
        """Swaps in the same files with less access."""
        self._swap(replace(self.snapshot, deployment=deployment))

    async def refresh_pins(self) -> None:
        if self.pins and await self.pins.refresh():
            self.rebuild()

    async def apply(self, deployment: Deployment) -> None:
        """Swaps in edited files whole, or raises InvalidDeployment and changes nothing."""
        if has_errors(deployment.problems):
            raise InvalidDeployment(deployment.problems)
        old = self.snapshot
        names = deployment.settings.upstreams
        fresh = {
            name: self._connect(name, deployment)
            for name in names
            if _link(deployment, name) != _link(old.deployment, name)
        }
        self._unused.update(fresh.values())
        try:
            # A replacement takes over once it is ready, so that its tools never vanish in between.
            with suppress(TimeoutError):
                async with asyncio.timeout(_INSPECT_SECONDS):
                    for name, upstream in fresh.items():
                        await (upstream.first_contact() if name in old.upstreams else upstream.file_read())
            snapshot = build_snapshot(
                deployment, {name: fresh.get(name) or old.upstreams[name] for name in names}, self.pins
            )
            # An error that an upstream's own listing has caused must not stop every later edit, such as revoking a key.
            known = {(problem.file, problem.message) for problem in self.snapshot.problems}
            if has_errors([problem for problem in snapshot.problems if (problem.file, problem.message) not in known]):
                raise InvalidDeployment(snapshot.problems)
        except InvalidDeployment:
            await self._close(fresh.values())
            raise
        self._swap(snapshot)
        self._unused.difference_update(fresh.values())
        for name in names:
            self._want_pins(name)
        if retired := set(old.upstreams.values()) - set(snapshot.upstreams.values()):
            self._unused |= retired
            longest_call = max((tool.longest_seconds for tool in old.tools.values()), default=0)
            self._tasks.spawn(self._close(retired, longest_call + _RETRY_SECONDS))

    async def close(self) -> None:
        await self._tasks.close()
        await self._close([*self.snapshot.upstreams.values(), *self._unused])

    async def _close(self, upstreams: Iterable[Upstream], after_seconds: float = 0) -> None:
        await asyncio.sleep(after_seconds)
        await asyncio.gather(*(upstream.close() for upstream in upstreams))
        self._unused.difference_update(upstreams)

    def _connect(self, name: str, deployment: Deployment) -> Upstream:
        def on_listing() -> None:
            # At once, so that no call reaches a changed tool while the store is being asked.
            self.rebuild()
            self._want_pins(name)

        settings, folder, history = deployment.settings.upstreams[name], deployment.folder, self.session_history
        own_files = gateway_files(deployment)
        credentials = credentials_for(name, deployment, self.vault)
        mcp = None
        if settings.mcp:
            mcp = McpUpstream(
                name, settings, folder, on_listing, self._clock, history, own_files, credentials=credentials
            )
        upstream = Upstream(name, settings, mcp, folder, on_listing, self._tell_of_offers, credentials=credentials)
        if upstream.document:
            upstream.document.start(own_files)
        return upstream

    def _want_pins(self, name: str) -> None:
        self._relisted.add(name)
        self._relisting = self._relisting or self._tasks.spawn(self._load_pins())

    async def _load_pins(self) -> None:
        while self._relisted:
            name = self._relisted.pop()
            upstream = self.snapshot.upstreams.get(name)
            pinning = upstream and self.snapshot.deployment.settings.upstreams[name].pin
            if self.pins and pinning and upstream and _has_pins(upstream):
                try:
                    await _read_pins(self.pins, upstream)
                    self.rebuild()
                except Unavailable:
                    self._relisted.add(name)
                    await asyncio.sleep(_RETRY_SECONDS)
        self._relisting = None

    def _swap(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._report()
        for listener in self.listeners:
            listener()
        self._tell_of_offers()

    def _tell_of_offers(self) -> None:
        for listener in self.offer_listeners:
            listener()

    def _report(self) -> None:
        if self._reported is not None:
            for problem in self.snapshot.problems:
                if problem not in self._reported:
                    log.log(logging.WARNING if problem.warning else logging.ERROR, "%s", problem)
            self._reported = set(self.snapshot.problems)


def _has_pins(upstream: Upstream) -> bool:
    """Whether it has listed tools that someone other than the operator can change."""
    return upstream.has_listed or ("://" in (upstream.settings.openapi or "") and upstream.imported() is not None)


async def _read_pins(pins: Pins, upstream: Upstream) -> None:
    if upstream.mcp:
        unread = upstream.mcp.unread
        for kind, listing in {TOOL: upstream.mcp.tools or [], **upstream.steering()}.items():
            if listing or kind not in unread:
                await pins.load(upstream.name, listing, kind)
    elif imported := upstream.imported():
        await pins.load_document(upstream.name, imported)


def _link(deployment: Deployment, name: str) -> object:
    """What an upstream's connection is made from. Its other settings can change while it stays open."""
    settings = deployment.settings.upstreams.get(name)
    apart = {*CallSettings.model_fields, *Marks.model_fields, "prefix", "pin", "trust_hints", "concurrency"}
    apart |= {"repeat_prefix", "include_tools", "exclude_tools"}
    return settings and (settings.model_dump(exclude=apart), deployment.documents.get(name))


async def inspect(deployment: Deployment) -> Snapshot:
    """What the deployment would serve, with its upstreams asked for their tools and then let go."""
    snapshots = SnapshotManager(deployment, Clock())
    try:
        for upstream in snapshots.snapshot.upstreams.values():
            await upstream.file_read()  # The time limit is for servers, not for a large document on a slow machine.
        await snapshots.first_listings(asyncio.get_running_loop().time() + _INSPECT_SECONDS)
        unreached = [
            deployment.source.at("upstreams", name).warning(
                f"the tools of {name} could not be checked: {upstream.problem or 'it did not answer'}"
            )
            for name, upstream in snapshots.snapshot.upstreams.items()
            if upstream.settings.imports and upstream.imported() is None
        ]
        return replace(snapshots.snapshot, problems=sorted(snapshots.snapshot.problems + unreached))
    finally:
        await snapshots.close()
