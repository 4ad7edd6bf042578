"""Seeing that a link in a result leads back to the upstream that gave it."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import msgspec

from callgate_gateway.core.call import Call
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.pacing import paced
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy import uris
from callgate_gateway.policy.offerings import Grants
from callgate_gateway.runs import links
from callgate_gateway.store.protocol import Store
from callgate_gateway.upstreams.upstream import Upstream, has_template_for
from callgate_registry.offering import READ, Entry, app_places, qualified, unqualified
from callgate_registry.routes import McpRoute

_MAX_REMEMBERED = 1000  # Of one result. Further links name their upstream themselves.


class Links(Guard):
    upstream: str
    rivals: Mapping[str, Upstream]  # The others that the agent may read from.
    grants: Grants
    store: Store

    @classmethod
    def build(cls, context: Context) -> Self | None:
        """With no rival there is only one upstream to ask, and nothing to remember."""
        tool, grants = context.tool, context.grants
        if not isinstance(tool.route, McpRoute):
            return None
        names = [name for name in grants.upstreams(context.agent, "resources") if name != tool.upstream]
        rivals = {name: each for name in names if (each := context.upstreams[name]).may_serve("resources")}
        return cls(tool.upstream, rivals, grants, context.services.store) if rivals else None

    async def after(self, call: Call, outcome: Outcome) -> None:
        result = outcome.result
        if result is None or result.kind != "mcp" or outcome.answered_by or b'ri"' not in result.data:  # No URI.
            return
        asked = call.arguments["uri"] if call.method == READ else None
        found = dict.fromkeys(place[key] for place, key in _places(result.value) if place[key] != asked)
        if not (given := [uri for uri in found if not uris.fault_in(uri)]):
            return
        free = [uri async for uri in paced(given[:_MAX_REMEMBERED]) if not await self._is_contested(call, uri)]
        kept = await self.store.transact(
            call.agent.name, lambda txn: {uri for uri in free if links.claim(txn, uri, self.upstream)}
        )
        if contested := set(given) - kept:
            value = msgspec.json.decode(result.data)
            for place, key in _places(value):
                if place[key] in contested:
                    place[key] = qualified(self.upstream, place[key])
            outcome.result = result.with_value(value)

    async def _is_contested(self, call: Call, uri: str) -> bool:
        for name in self.grants.readers(call.agent, uri, self.rivals):
            listing = await self.rivals[name].resources_of(call.agent, call.run_id)
            if uri in listing.resources or uri in self.grants.offerings[name].apps or has_template_for(listing, uri):
                return True
        return unqualified(uri)[0] is not None


def _places(result: dict[str, Any]) -> Iterator[tuple[Entry, str]]:
    """Each object that holds a resource's URI, with the key."""
    blocks = [*_objects(result.get("content")), *(each.get("content") for each in _objects(result.get("messages")))]
    holders = [block if block.get("type") == "resource_link" else block.get("resource") for block in _objects(blocks)]
    for holder in _objects([*holders, *_objects(result.get("contents"))]):
        if isinstance(holder.get("uri"), str):
            yield holder, "uri"
    yield from app_places(result.get("_meta"))


def _objects(value: Any) -> list[Entry]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
