"""Resources, prompts, completion and instructions, as the MCP endpoint uses them."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from callgate_gateway.core.call import Agent, Call, Caller
from callgate_gateway.core.errors import Refused, Unavailable, unavailable
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.pacing import paced
from callgate_gateway.core.run import Run
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.guards.guard import Services
from callgate_gateway.pipeline.chain import NO_STORE
from callgate_gateway.pipeline.offered import Offered, instructions_of, offered_to, prompts_for
from callgate_gateway.pipeline.routing import Known, as_call, candidates, route
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_gateway.runs import links
from callgate_gateway.runs.inheritance import in_scope
from callgate_gateway.upstreams.upstream import SUBSCRIBER, Subscriber
from callgate_registry.offering import COMPLETE, READ, SUBSCRIBE, UNROUTED, Kind, Offering, qualified, unqualified

if TYPE_CHECKING:
    from callgate_gateway.upstreams.mcp.listing import Resources

__all__ = ["Offered", "Offers", "as_call"]

_MAX_LISTS = 256
_MAX_KEPT = 500_000  # Resources, in all the lists that are kept.
_KINDS: tuple[Kind, ...] = ("resources", "prompts")


class Offers:
    def __init__(
        self,
        snapshots: SnapshotManager,
        services: Services,
        execute: Callable[[Call, Snapshot, Offering], Awaitable[Outcome]],
    ) -> None:
        self._snapshots = snapshots
        self._services = services
        self._execute = execute
        self._lists: OrderedDict[object, Offered] = OrderedDict()  # The least recently used comes first.
        self._listing = asyncio.Lock()  # Long lists are made one at a time, so that they leave room for calls.
        self._tasks = BackgroundTasks()
        self._subscribed: dict[Subscriber, Call] = {}
        self._holding: set[Subscriber] = set()  # Those, and the ones that are being opened or closed.
        snapshots.listeners.append(self._follow_snapshot)

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*(subscriber.held.aclose() for subscriber in self._holding))

    async def listed(self, agent: Agent, run_id: str) -> Offered:
        await self._snapshots.first_listings()
        scope, snapshot = await self._services.runs.scope(agent.name, run_id), self._snapshots.snapshot
        listings = await _listings(snapshot, agent, run_id, snapshot.grants.upstreams(agent, "resources"))
        checksums = tuple((name, each.checksum) for name, each in listings.items())
        key = snapshot.grants, snapshot.grants.audience(agent), tuple(scope), checksums
        if not listings and not snapshot.grants.upstreams(agent, "prompts"):
            return await offered_to(snapshot, agent, scope, listings)
        if key not in self._lists:
            async with self._listing:
                if key not in self._lists:
                    self._lists[key] = await offered_to(snapshot, agent, scope, listings)
                    self._make_room()
        self._lists.move_to_end(key)
        return self._lists[key]

    def _make_room(self) -> None:
        lists = self._lists
        while len(lists) > _MAX_LISTS or (
            len(lists) > 1 and sum(len(each.resources) for each in lists.values()) > _MAX_KEPT
        ):
            lists.popitem(last=False)

    async def instructions(self, agent: Agent, run_id: str) -> str | None:
        """Those of the upstreams of which it may use anything."""
        await self._snapshots.first_listings()
        snapshot = self._snapshots.snapshot
        grants = snapshot.grants
        if not (speaking := {name for name, own in grants.offerings.items() if own.instructions}):
            return None
        scope = await self._services.runs.scope(agent.name, run_id)
        usable = {prompt.upstream for prompt in await prompts_for(snapshot, agent, scope)}
        usable |= {name for name in grants.readable(agent) if in_scope(scope, grants.offerings[name].resource)}
        async for tool in paced(snapshot.tools.values()):
            is_open = tool.upstream in speaking and tool.upstream not in usable
            if is_open and snapshot.offers(agent, tool) and in_scope(scope, tool):
                usable.add(tool.upstream)
        return instructions_of(snapshot, usable)

    async def capabilities(self, agent: Agent) -> set[str]:
        kinds = {str(kind) for kind in _KINDS if self._snapshots.snapshot.grants.upstreams(agent, kind)}
        return kinds | {"completions"} if kinds else kinds

    def may_read(self, agent: Agent, uri: str) -> bool:
        """Whether policy could let it, from any upstream that the URI may mean."""
        snapshot = self._snapshots.snapshot
        try:
            among, own = candidates(snapshot, uri)
        except Refused:
            return False
        return bool(snapshot.grants.readers(agent, own, among))

    async def call(self, call: Call) -> Outcome:
        """However it ends, it is recorded. Never cancel this."""
        assert call.method
        await self._snapshots.first_listings()
        try:
            if call.error:
                raise Refused(call.error)
            known, snapshot = await self._known(call), self._snapshots.snapshot
            entry, arguments = route(snapshot, call.agent, call.method, call.arguments, known)
        except (Refused, Unavailable) as refusal:
            error = refusal.error if isinstance(refusal, Refused) else unavailable(NO_STORE)
            return await self._execute(replace(call, error=error), self._snapshots.snapshot, UNROUTED[call.method])
        outcome = await self._execute(replace(call, tool_name=entry.name, arguments=arguments), snapshot, entry)
        if call.method == READ and outcome.result and "contents" in outcome.result.value:
            given, own, value = call.arguments["uri"], arguments["uri"], outcome.result.value
            if given != own:
                contents = [each | {"uri": given} if each["uri"] == own else each for each in value["contents"]]
                outcome.result = outcome.result.with_value(value | {"contents": contents})
        return outcome

    async def subscribe(
        self, call: Call, on_update: Callable[[str], None]
    ) -> tuple[Outcome, Callable[[], None] | None]:
        """With the outcome, if it is no error, what ends the subscription."""
        lineage: list[Run] = []
        subscriber = Subscriber(partial(self._pass_on, call, lineage, on_update))
        outcome = await self._open(call, subscriber)
        if outcome.error:
            return outcome, None
        lineage += outcome.admission.lineage
        self._subscribed[subscriber] = call
        return outcome, partial(self._stop, subscriber)

    async def _open(self, call: Call, subscriber: Subscriber) -> Outcome:
        self._holding.add(subscriber)
        token = SUBSCRIBER.set(subscriber)
        try:
            outcome = await self.call(call)
        finally:
            SUBSCRIBER.reset(token)
        if outcome.error or subscriber.has_left:
            await self._release(subscriber)
        return outcome

    async def _release(self, subscriber: Subscriber) -> None:
        await subscriber.held.aclose()
        self._holding.discard(subscriber)

    def _stop(self, subscriber: Subscriber) -> None:
        subscriber.has_left = True
        self._subscribed.pop(subscriber, None)
        self._tasks.spawn(self._release(subscriber))

    def _follow_snapshot(self) -> None:
        """An edit may have replaced an upstream's connection, and what was watched there is asked for again."""
        self._lists.clear()
        upstreams = self._snapshots.snapshot.upstreams
        for subscriber, call in self._subscribed.items():
            if (old := subscriber.upstream) and (new := upstreams.get(old.name, old)) is not old and new.has_listed:
                subscriber.upstream = None
                self._tasks.spawn(self._renew(replace(call, caller=Caller()), subscriber))

    async def _renew(self, call: Call, subscriber: Subscriber) -> None:
        await self._release(subscriber)
        await asyncio.shield(self._open(call, subscriber))

    def _pass_on(
        self, call: Call, lineage: list[Run], on_update: Callable[[str], None], upstream: str, uri: str
    ) -> None:
        """An update may be of a resource below the one that was asked for, so policy is asked again."""
        snapshot, agent = self._snapshots.snapshot, call.agent
        if not self.may_read(agent, qualified(upstream, uri)):
            return
        entry = snapshot.grants.offerings[upstream].resource.used_by(SUBSCRIBE)
        if not any(halt.covers(call, entry, lineage) for halt in self._services.halts.active):
            uri = snapshot.deployment.secrets.for_reply(upstream, failed=False).text(uri)
            on_update(qualified(upstream, uri) if unqualified(call.arguments["uri"])[0] else uri)

    async def _known(self, call: Call) -> Known:
        """Where one upstream is the only choice, nothing need be looked up."""
        snapshot, agent, arguments = self._snapshots.snapshot, call.agent, call.arguments
        usable = snapshot.grants.upstreams(agent, "resources")
        if call.method == COMPLETE and arguments["ref"]["type"] == "ref/resource":
            return Known(await _listings(snapshot, agent, call.run_id, usable))
        if call.method not in (READ, SUBSCRIBE) or not usable:
            return Known({})
        among, uri = candidates(snapshot, arguments["uri"])
        if len(among) < 2:
            return Known({})
        readers = snapshot.grants.readers(agent, uri, among)
        listings = await _listings(snapshot, agent, call.run_id, readers if len(readers) > 1 else ())
        return Known(listings, await self._services.store.transact(agent.name, partial(links.giver_of, uri=uri)))


async def _listings(snapshot: Snapshot, agent: Agent, run_id: str, names: Sequence[str]) -> "dict[str, Resources]":
    listings = await asyncio.gather(*(snapshot.upstreams[name].resources_of(agent, run_id) for name in names))
    return dict(zip(names, listings, strict=True))
